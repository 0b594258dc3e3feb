"""Makes caches that the plan can advance in place, and lends it a caller's own."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ..._core.dispatch import KERNEL_DTYPES


def growing_cache(config: Any, dtype: torch.dtype | None = None) -> Any:
    """A `DynamicCache` whose attention layers append in place, and hold `dtype` or the model's."""
    from transformers import DynamicCache

    check_cache_dtype(dtype)
    cache = DynamicCache(config=config)
    lend(cache, {}, dtype)
    return cache


def check_cache_dtype(dtype: torch.dtype | None) -> None:
    if dtype is not None and dtype not in KERNEL_DTYPES:
        raise TypeError(f"dtype must be torch.float32, bfloat16, float16 or None, got {dtype!r}")


@contextmanager
def growing(cache: Any, config: Any, is_seen: bool) -> Iterator[None]:
    """Within this a stock `DynamicCache` grows in place. If it is seen, it gets its layers back."""
    from transformers.cache_utils import DynamicCache, DynamicLayer

    originals: dict[int, Any] = {}
    if type(cache) is DynamicCache and not cache.offloading:
        if cache.layer_class_to_replicate is DynamicLayer:
            count = config.get_text_config(decoder=True).num_hidden_layers
            cache.layers += [DynamicLayer() for _ in range(len(cache), count)]
        lend(cache, originals)
    try:
        yield
    finally:
        if is_seen:
            give_back(cache, originals)


def lend(cache: Any, originals: dict[int, Any], dtype: torch.dtype | None = None) -> None:
    """Moves what the stock attention layers hold to growing ones, and them to `originals`."""
    from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

    from .growing_layer import GrowingLayer

    for index, stock in enumerate(cache.layers):
        if type(stock) in (DynamicLayer, DynamicSlidingWindowLayer):
            layer = GrowingLayer(dtype, getattr(stock, "sliding_window", None))
            layer.record_past = getattr(stock, "record_past", False)
            if length := stock.get_seq_length():
                layer.hold(stock.keys, stock.values, length)
            originals[index], cache.layers[index] = stock, layer
            stock.reset()


def give_back(cache: Any, originals: dict[int, Any]) -> None:
    if any(cache.layers[index].is_void for index in originals):
        cache.reset()  # since stock layers could not refuse the next step
    for index, stock in originals.items():
        layer = cache.layers[index]
        if layer.length:
            layer.trim()
            stock.lazy_initialization(layer.keys, layer.values)
            stock.keys, stock.values = layer.keys, layer.values
        if layer.window:
            stock.cumulative_length, stock.record_past = layer.length, layer.record_past
        cache.layers[index] = stock
