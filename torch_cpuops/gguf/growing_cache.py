"""Appends to transformers' `DynamicCache` in place. Its own `update` copies every earlier token.

A layer's keys and values become views of a larger buffer. Only positions that no view has shown
are ever written, so a tensor that somebody holds never changes. Whatever else happens to the
layer, such as a crop or a beam reorder, replaces its tensors, and the next append starts afresh.
"""

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer

# A buffer is copied once in this many tokens.
_SPARE_TOKENS = 128


class _Room(NamedTuple):
    """Weak, so that the layer alone decides how long its memory lives."""

    keys: ref[Tensor]
    values: ref[Tensor]
    spare: int
    for_inference: bool  # torch refuses to write such a buffer outside of inference mode


_rooms: "WeakKeyDictionary[DynamicLayer, _Room]" = WeakKeyDictionary()


def update(cache: Any, index: int, key: Tensor, value: Tensor, **options: Any) -> Any:
    """As `cache.update`, for `[B, heads, T, size]` tensors that need no gradient."""
    layer = None if torch.compiler.is_compiling() else _growable_layer(cache, index, key, value)
    if layer is None:
        return cache.update(key, value, index, **options)

    keys, values, room = layer.keys, layer.values, _rooms.get(layer)
    for_inference = torch.is_inference_mode_enabled()
    if (
        room is not None
        and room.keys() is keys
        and room.values() is values
        and room.spare > 0
        and room.for_inference == for_inference
    ):
        spare = room.spare
    else:
        keys, values, spare = _with_room(keys), _with_room(values), _SPARE_TOKENS
    layer.keys, layer.values = keys, values = _extended(keys, key), _extended(values, value)
    _rooms[layer] = _Room(ref(keys), ref(values), spare - 1, for_inference)
    return keys, values


def _growable_layer(cache: Any, index: int, key: Tensor, value: Tensor) -> Any:
    if type(cache) is not DynamicCache or cache.offloading or index >= len(cache.layers):
        return None
    layer = cache.layers[index]
    if type(layer) is not DynamicLayer or not layer.is_initialized:
        return None
    return (
        layer if _is_next_token(layer.keys, key) and _is_next_token(layer.values, value) else None
    )


def _is_next_token(past: Tensor, new: Tensor) -> bool:
    if past.dim() != 4 or past.dtype is not new.dtype or past.device != new.device:
        return False
    batch, heads, _, size = past.shape
    return new.shape == (batch, heads, 1, size)


def _with_room(past: Tensor) -> Tensor:
    batch, heads, tokens, size = past.shape
    # Zeros, since saving the cache writes the whole buffer.
    buffer = past.new_zeros(batch, heads, tokens + _SPARE_TOKENS, size)
    return buffer[:, :, :tokens].copy_(past)


def _extended(past: Tensor, new: Tensor) -> Tensor:
    batch, heads, tokens, size = past.shape
    longer = past.as_strided((batch, heads, tokens + 1, size), past.stride())
    longer.narrow(2, tokens, 1).copy_(new)
    return longer
