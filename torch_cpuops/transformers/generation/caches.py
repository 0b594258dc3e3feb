"""Makes caches that the plan can advance in place, and lends it a caller's own."""

from typing import Any

import torch

from ..._core.watching import comes_from_library
from ...runtime import check_cache_dtype


def growing_cache(config: Any, dtype: torch.dtype | None = None) -> Any:
    """A `DynamicCache` whose attention layers append in place, and hold `dtype` or the model's."""
    from transformers import DynamicCache

    check_cache_dtype(dtype)
    lend(cache := DynamicCache(config=config), {}, dtype)
    return cache


def is_known(cache: Any) -> bool:
    from transformers import cache_utils as stock

    from .growing_layer import GrowingLayer

    attentions = stock.DynamicLayer, stock.DynamicSlidingWindowLayer, GrowingLayer
    kinds = *attentions, stock.LinearAttentionLayer, stock.DummyLayer
    is_dynamic = type(cache) is stock.DynamicCache and not cache.offloading
    updates = [kind.update for kind in (stock.DynamicCache, *attentions)]
    is_stock = is_dynamic and all(map(comes_from_library, updates))
    return is_stock and all(type(layer) in kinds for layer in cache.layers)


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
        stock.reset()  # again, should `lend` have been interrupted
        if layer.length:
            layer.trim()
            stock.lazy_initialization(layer.keys, layer.values)
            stock.keys, stock.values = layer.keys, layer.values
        if layer.window:
            stock.cumulative_length, stock.record_past = layer.length, layer.record_past
        cache.layers[index] = stock
