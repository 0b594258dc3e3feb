"""A matrix in a pickle: GGUF's blocks, which no CPU and no release will read differently."""

from multiprocessing.reduction import ForkingPickler
from typing import Any, ClassVar
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from .matrix import PackedMatrix, pack, unpack


class PickledMatrix:
    """Unpickles as a `PackedMatrix`. Weights that share a matrix share one of these too."""

    _alive: ClassVar["WeakValueDictionary[int, PickledMatrix]"] = WeakValueDictionary()

    def __init__(self, matrix: PackedMatrix) -> None:
        self.matrix = matrix

    @classmethod
    def of(cls, matrix: PackedMatrix) -> "PickledMatrix":
        return cls._alive.setdefault(id(matrix.data), cls(matrix))

    def __reduce__(self) -> tuple[Any, ...]:
        return _pack, (unpack(self.matrix), self.matrix.format)


def _pack(blocks: Tensor, format: str) -> PackedMatrix:
    """Not `pack` itself, which the end of a user's `safe_globals` block would forbid again."""
    return pack(blocks, format)


torch.serialization.add_safe_globals([_pack])
# A worker process gets the matrix itself, in shared memory: unpacked blocks would be a temporary,
# freed before a spawned worker could open it.
ForkingPickler.register(PickledMatrix, lambda held: (PackedMatrix, tuple(held.matrix)))
