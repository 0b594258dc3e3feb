"""An attention cache that appends in place. transformers' own copies it all at each step.

This module imports transformers.
"""

import math
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer

from ..._core.checks import has_values

_LEAST_SPARE_TOKENS = 256


class GrowingLayer(DynamicLayer):
    """`keys` and `values` are views of two rooms, `[B, heads, length and more, size]`."""

    is_void = False  # once a step has failed half way, which leaves the cache's layers at odds

    def __init__(self, dtype: torch.dtype | None = None) -> None:
        self.held_dtype = dtype  # None is that of the first keys
        self.rooms: list[Any] = [None, None]
        self.length = 0
        self._capacity = 0  # A tensor that was assigned has none: it may be somebody else's.
        super().__init__()

    def _view(self, index: int) -> Tensor | None:
        return self.rooms[index].narrow(2, 0, self.length) if self._capacity else self.rooms[index]

    def _assign(self, index: int, tensor: Tensor | None) -> None:
        self.rooms, self._capacity = [self.keys, self.values], 0
        self.rooms[index] = tensor
        self.length = 0 if self.rooms[0] is None else self.rooms[0].size(2)

    keys = property(lambda self: self._view(0), lambda self, new: self._assign(0, new))
    values = property(lambda self: self._view(1), lambda self, new: self._assign(1, new))

    def reserve(
        self, like: Tensor, heads: int, sizes: tuple[int, int], tokens: int
    ) -> list[Tensor]:
        """The rooms, with space for more tokens. `like` has the batch, the dtype and the device."""
        if self.is_void:
            raise RuntimeError("an earlier step failed half way through this cache; reset() it")
        needed = self.length + tokens
        if needed <= self._capacity and self.length:
            return self.rooms
        capacity = needed + max(_LEAST_SPARE_TOKENS, needed // 8)
        dtype = self.held_dtype or like.dtype
        with torch.inference_mode(False):  # so that a later turn may write them in any mode
            rooms = [
                like.new_empty(len(like), heads, capacity, size, dtype=dtype) for size in sizes
            ]
        if self.length:
            if len(self.rooms[0]) != len(like):
                raise ValueError(f"the cache has {len(self.rooms[0])} rows, the input {len(like)}")
            for index, room in enumerate(rooms):
                self._copy(self._view(index), room.narrow(2, 0, self.length))
        self.rooms, self._capacity = rooms, capacity
        self.device, self.is_initialized = like.device, True
        return rooms

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        self.update(key_states[:, :, :0], value_states[:, :, :0])

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        _, heads, tokens, size = key_states.shape
        rooms = self.reserve(key_states, heads, (size, value_states.size(3)), tokens)
        for room, new in zip(rooms, (key_states, value_states), strict=True):
            self._copy(new, room.narrow(2, self.length, tokens))
        self.length += tokens
        return self._as(self.keys, key_states.dtype), self._as(self.values, value_states.dtype)

    def _copy(self, source: Any, place: Tensor) -> None:
        self._check_range(place.copy_(source))

    def _as(self, held: Tensor, dtype: torch.dtype) -> Tensor:
        return held if held.dtype is dtype else self._check_range(held.to(dtype))

    def _check_range(self, x: Tensor) -> Tensor:
        """An overflow would turn every later token's logits into NaN."""
        is_checked = x.dtype is torch.float16 and has_values(x)
        if is_checked and not math.isfinite(x.detach().sum(dtype=torch.float32)):
            self.is_void = True
            raise RuntimeError(
                "a float16 cache holds at most 65,504, and this model computed more, or NaN; "
                "use bfloat16 or float32 for the cache, and for the model if that is float16"
            )
        return x

    def reset(self) -> None:
        super().reset()
        self.is_void = False

    def get_seq_length(self) -> int:
        return self.length

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0 or not self._capacity:
            super().crop(tokens_to_remove)
        else:
            self.length = max(self.length + int(tokens_to_remove), 0)

    def reorder_cache(self, beam_idx: Any) -> None:
        if self.length:
            self.rooms = [room.index_select(0, beam_idx) for room in self.rooms]

    def __getstate__(self) -> dict[str, Any]:
        """Without the spare room, whose memory holds whatever was there before."""
        rooms = [None if view is None else view.clone() for view in (self.keys, self.values)]
        return {**vars(self), "rooms": rooms, "_capacity": 0}
