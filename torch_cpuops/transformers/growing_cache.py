"""A cache that appends in place. transformers' own copies every earlier token at each step.

Its keys and values are views that are not contiguous, and it cannot be cropped or reordered, so it
is for the command line's loop and is never handed to a caller.
"""

from typing import Any

from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer

# A buffer is copied once in this many tokens.
_SPARE_TOKENS = 256


class _Buffer:
    """Rows of `[B, heads, T, size]`, with room for more."""

    def __init__(self, like: Tensor) -> None:
        self._room, self._used = like[:, :, :0], 0

    def append(self, new: Tensor) -> Tensor:
        batch, heads, count, size = new.shape
        start, self._used = self._used, self._used + count
        if self._used > self._room.size(2):
            past = self._room.narrow(2, 0, start)
            self._room = new.new_empty(batch, heads, self._used + _SPARE_TOKENS, size)
            self._room.narrow(2, 0, start).copy_(past)
        self._room.narrow(2, start, count).copy_(new)
        return self._room.narrow(2, 0, self._used)


class _GrowingLayer(DynamicLayer):
    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
            self._keys, self._values = _Buffer(key_states), _Buffer(value_states)
        self.keys, self.values = self._keys.append(key_states), self._values.append(value_states)
        return self.keys, self.values


def growing_cache(config: Any) -> DynamicCache:
    cache = DynamicCache(config=config)
    for index, layer in enumerate(cache.layers):
        if type(layer) is DynamicLayer:
            cache.layers[index] = _GrowingLayer()
    return cache
