"""`Rooms` as a layer of transformers' cache. This module imports transformers."""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer

from ...runtime import Rooms


class GrowingLayer(Rooms, DynamicLayer):
    """Stands for a `DynamicLayer` or a `DynamicSlidingWindowLayer`, which copy all at each step."""

    is_initialized = property(lambda self: self.rooms[0] is not None)
    is_sliding = property(lambda self: self.window is not None)
    device = property(lambda self: self.rooms[0].device)
    # `DynamicCache(iter(cache))` finds the window here.
    _sliding_window_tensor = property(lambda self: self.window and torch.tensor(self.window))

    @property
    def record_past(self) -> bool:
        return self.kept_from is not None

    @record_past.setter
    def record_past(self, is_on: bool) -> None:
        self.kept_from = self.oldest if is_on and self.window else None

    def activate_past_recording(self, **kwargs: Any) -> None:
        self.record_past = True

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        self.append(key_states[:, :, :0], value_states[:, :, :0])

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        return self.append(key_states, value_states)

    def get_seq_length(self) -> int:
        return self.length

    def get_max_length(self) -> int:
        return self.window or -1

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        offset = self.seen_from(self.length)
        return self.length + query_length - offset, offset

    def crop(self, tokens_to_remove: int) -> None:
        if self.seen_from(self.length) and not self.record_past:
            raise RuntimeError("to crop past the window, call `activate_past_recording` first")
        if tokens_to_remove > 0:
            super().crop(tokens_to_remove)  # which says what is wrong
        self.rewind(max(self.length + int(tokens_to_remove), 0))

    def reorder_cache(self, beam_idx: Any) -> None:
        self.select(beam_idx)

    def reset(self) -> None:
        self.hold(None, None, 0)
        self.is_void = False
