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
    _swap_layers(cache, dtype)
    return cache


def check_cache_dtype(dtype: torch.dtype | None) -> None:
    if dtype is not None and dtype not in KERNEL_DTYPES:
        raise TypeError(f"dtype must be torch.float32, bfloat16, float16 or None, got {dtype!r}")


@contextmanager
def growing(cache: Any, config: Any, is_seen: bool) -> Iterator[None]:
    """Within this a stock `DynamicCache` grows in place. If it is seen, it gets its layers back."""
    from transformers.cache_utils import DynamicCache, DynamicLayer

    is_stock = type(cache) is DynamicCache and not cache.offloading
    if is_stock and cache.layer_class_to_replicate is DynamicLayer:
        cache.layers += [DynamicLayer() for _ in range(len(cache), config.num_hidden_layers)]
    originals = _swap_layers(cache, None) if is_stock else {}
    try:
        yield
    finally:
        if any(cache.layers[index].is_void for index in originals):
            cache.reset()  # since stock layers could not refuse the next step
        for index, original in originals.items() if is_seen else ():
            layer, cache.layers[index] = cache.layers[index], original
            original.reset()
            if layer.length:
                original.update(layer.keys, layer.values)


def _swap_layers(cache: Any, dtype: torch.dtype | None) -> dict[int, Any]:
    from transformers.cache_utils import DynamicLayer

    from .growing_layer import GrowingLayer

    originals = {i: layer for i, layer in enumerate(cache.layers) if type(layer) is DynamicLayer}
    for index, original in originals.items():
        layer = cache.layers[index] = GrowingLayer(dtype)
        if original.get_seq_length():
            layer.keys, layer.values, layer.is_initialized = original.keys, original.values, True
    return originals
