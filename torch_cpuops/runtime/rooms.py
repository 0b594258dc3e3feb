"""A layer's keys and values, in memory with room to append to."""

import math
from typing import Any

import torch
from torch import Tensor

from .._core.checks import has_values
from .._core.dispatch import KERNEL_DTYPES

_SPARE_FOR_ONE_ROW = 256
_SPARE_BESIDE_A_WINDOW = 16


class Rooms:
    """`keys` and `values` are views of two rooms, `[B, heads, positions and spare ones, size]`."""

    window: int | None = None  # a token sees this many keys, with its own
    first = 0  # the position at the rooms' index 0
    limit = 0  # a length that is not expected to be passed, so that no room is spared beyond it
    expected = 0  # a length that is sure to come, so that a prompt's chunks never move the rooms
    kept_from: int | None = None  # for a rollback: keeps positions that leave the window
    is_void = False  # once a step has failed half way, which leaves the cache's layers at odds

    def __init__(self, dtype: torch.dtype | None = None, window: int | None = None) -> None:
        self.held_dtype, self.window = dtype, window  # No dtype is that of the first keys.
        self.hold(None, None, 0)

    def hold(self, keys: Tensor | None, values: Tensor | None, length: int) -> None:
        """Takes the positions before `length`. They may be somebody else's, so none is written."""
        first = 0 if keys is None else length - keys.size(2)
        self.rooms: list[Any] = [keys, values]
        self.first, self.length, self._capacity = first, length, 0
        self.kept_from = None if self.kept_from is None else first

    @property
    def oldest(self) -> int:
        """The position at which `keys` and `values` begin."""
        start = self.seen_from(self.length) if self.kept_from is None else self.kept_from
        return max(start, self.first)

    def seen_from(self, position: int) -> int:
        """The first position that a token at `position` sees."""
        return 0 if self.window is None else max(position - self.window + 1, 0)

    def _between(self, start: int, end: int) -> list[Any]:
        start, end = start - self.first, end - self.first
        return [None if room is None else room[:, :, start:end] for room in self.rooms]

    def _assign(self, keys: Tensor | None, values: Tensor | None) -> None:
        held = 0 if keys is None else keys.size(2)
        self.hold(keys, values, held if self.window is None else max(self.length, held))

    def _views(self) -> list[Any]:
        is_whole = not self._capacity and self.oldest == self.first
        return self.rooms if is_whole else self._between(self.oldest, self.length)

    keys = property(lambda self: self._views()[0], lambda self, x: self._assign(x, self.values))
    values = property(lambda self: self._views()[1], lambda self, x: self._assign(self.keys, x))

    def reserve(
        self, like: Tensor, heads: int, sizes: tuple[int, int], tokens: int
    ) -> list[Tensor]:
        """The rooms, with space for more tokens. `like` has the batch, the dtype and the device."""
        if self.is_void:
            raise RuntimeError("an earlier step failed half way through this cache; reset() it")
        if self.length + tokens > self._capacity or not self.length:
            self._move(like, heads, sizes, self.oldest, self.length + tokens)
        return self.rooms

    def _move(
        self, like: Tensor, heads: int, sizes: tuple[int, int], first: int, needed: int
    ) -> None:
        """A window slides into new rooms too, so that views of the old ones stay true."""
        self._check_batch(like)
        needed = needed if self.window else max(needed, self.expected)
        capacity = needed + self._spare(len(like), first, needed)
        shape, dtype = (len(like), heads, capacity - first), self.held_dtype or like.dtype
        with torch.inference_mode(False):  # so that a later turn may write them in any mode
            rooms = [like.new_empty(*shape, size, dtype=dtype) for size in sizes]
        if self.length:
            for room, held in zip(rooms, self._between(first, self.length), strict=True):
                self._check_range(room[:, :, : self.length - first].copy_(held))
        self.rooms, self.first, self._capacity = rooms, first, capacity

    def _spare(self, batch: int, first: int, needed: int) -> int:
        # A batch's step takes longer, so that a copy counts for less and its memory for more.
        spare = max((needed - first) // 8, _SPARE_FOR_ONE_ROW // max(batch, 1) ** 2)
        if self.window is not None:
            if needed - first > 2 * self.window + _SPARE_BESIDE_A_WINDOW and self.kept_from is None:
                return 0  # So the step after a prompt lets go of it.
            spare = min(spare, max(self.window // 8, _SPARE_BESIDE_A_WINDOW))
        return min(spare, self.limit - needed) if needed <= self.limit else spare

    def _check_batch(self, like: Tensor) -> None:
        if self.length and len(self.rooms[0]) != len(like):
            raise ValueError(f"the cache has {len(self.rooms[0])} rows, the input {len(like)}")

    def append(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the keys and values that the new tokens see."""
        self._check_batch(keys)
        (_, heads, tokens, size), past = keys.shape, self.length
        self.reserve(keys, heads, (size, values.size(3)), tokens)
        for place, new in zip(self._between(past, past + tokens), (keys, values), strict=True):
            self._check_range(place.copy_(new))
        self.length += tokens
        seen = self._between(max(self.seen_from(past), self.first), self.length)
        return self._as(seen[0], keys.dtype), self._as(seen[1], values.dtype)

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

    def reaches(self, position: int) -> bool:
        """Whether it holds all that a token at `position` sees."""
        return self.first <= self.seen_from(position) and position <= self.length

    def rewind(self, position: int) -> None:
        if not self.reaches(position):
            raise RuntimeError(f"the cache no longer holds the window before position {position}")
        if not self._capacity:
            self.rooms = self._between(self.first, position)
        self.length = position
        self.kept_from = None if self.kept_from is None else self.seen_from(position)

    def fork(self, position: int, tokens: int) -> "Rooms":
        """A copy of what comes before `position`, with room for more tokens."""
        other = self.view(position)
        keys, values = other.rooms
        sizes, tokens = (keys.size(3), values.size(3)), min(tokens, self.window or tokens)
        other._move(keys, keys.size(1), sizes, other.first, position + tokens)
        return other

    def view(self, position: int) -> "Rooms":
        """What comes before `position`, in this one's memory, which it never writes."""
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        keys, values = self._between(self.first, position)
        other.hold(keys, values, position)
        other.expected = 0
        return other

    def trim(self) -> None:
        """Moves to memory that holds `keys` and `values` and nothing else."""
        keys, values = (x if x is None or _is_all(x) else x.clone() for x in self._views())
        self.hold(keys, values, self.length)

    def select(self, rows: Tensor) -> None:
        """Makes row `i` what `rows[i]` was. Beam search leaves many where they are."""
        if not self.length:
            return
        if not self._capacity or len(rows) != len(self.rooms[0]):
            keys, values = (x.index_select(0, rows) for x in self._views())
            self.hold(keys, values, self.length)
            return
        moved = (rows != torch.arange(len(rows), device=rows.device)).nonzero()[:, 0]
        for x in self._between(self.first, self.length):
            x[moved] = x[rows[moved]]

    def __getstate__(self) -> dict[str, Any]:
        """Without the spare room, whose memory holds whatever was there before."""
        rooms = [None if x is None else x.clone() for x in self._views()]
        return {**vars(self), "rooms": rooms, "first": self.oldest, "_capacity": 0}


def most_capacity(length: int) -> int:
    """The positions that rooms may have, with the spare ones."""
    return length + max(length // 8, _SPARE_FOR_ONE_ROW)


def check_cache_dtype(dtype: torch.dtype | None) -> None:
    if dtype is not None and dtype not in KERNEL_DTYPES:
        raise TypeError(f"dtype must be torch.float32, bfloat16, float16 or None, got {dtype!r}")


def _is_all(x: Tensor) -> bool:
    return x.nbytes == x.untyped_storage().nbytes()
