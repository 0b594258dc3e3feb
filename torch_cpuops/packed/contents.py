"""A packed matrix with all that it takes to read and to rewrite the dense weight it stands for."""

import math
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from .._core.checks import has_values
from . import functions
from .matrix import (
    PackedMatrix,
    check_header,
    check_is_packed,
    check_size,
    first_expert,
    row_slices,
)
from .rotation import Rotation, check_rotation, hadamard, rotation_arguments
from .rounding import changed


@dataclass(frozen=True)
class Contents:
    data: Tensor
    format: str
    out_features: int
    signs: Tensor | None = None
    block_size: int = 0
    # The dense columns are a grid of this many runs, and the matrix has that grid transposed.
    column_grid: tuple[int, int] | None = None
    # Counts writes up or down by their sign. So a repeated change moves other codes each time, and
    # its opposite, as in an unmerge, moves the last ones back.
    turn: int = 0
    kernel_size: tuple[int, ...] = ()  # a convolution's, whose dense rows have these last axes

    @classmethod
    def of(
        cls, matrix: PackedMatrix, rotation: Rotation | None = None, *, is_stack: bool = False
    ) -> "Contents":
        check_is_packed(matrix)
        one = first_expert("data", matrix) if is_stack else matrix
        check_size(one)
        check_header(one)
        return cls(*matrix).rotated(rotation)

    @property
    def matrix(self) -> PackedMatrix:
        return PackedMatrix(self.data, self.format, self.out_features)

    @property
    def shape(self) -> tuple[int, ...]:
        channels = self.matrix.in_features // math.prod(self.kernel_size)
        return *self.data.shape[:-1], self.out_features, channels, *self.kernel_size

    @property
    def row_size(self) -> int:
        return math.prod(self.shape[self.data.dim() :])

    def rotated(self, rotation: Rotation | None) -> "Contents":
        signs, block_size = rotation_arguments(rotation)
        check_rotation(signs, block_size, self.matrix.in_features)
        signs = None if signs is None else signs.to(self.data.device)
        return replace(self, signs=signs, block_size=block_size)

    def rows(self, indices: Tensor, dtype: torch.dtype) -> Tensor:
        """Dense rows of one matrix."""
        like = self.data.new_empty(0, dtype=dtype)
        rows = functions.embedding(indices, self.matrix, like, self.signs, self.block_size)
        return transpose_runs(rows, self.column_grid[::-1]) if self.column_grid else rows

    def expand(self, first: int, last: int, dtype: torch.dtype) -> Tensor:
        """A range of dense rows, counted through all the experts of a stack."""
        if self.data.dim() == 1:
            return self.rows(torch.arange(first, last, device=self.data.device), dtype)
        size = self.out_features
        return torch.cat(
            [
                self._expert(start // size).expand(
                    max(first - start, 0), min(last - start, size), dtype
                )
                for start in range(first // size * size, last, size)
            ]
        )

    def kept_dense(self) -> Tensor:
        """One small matrix in float32, expanded once. Any change makes new `Contents`."""
        if (dense := vars(self).get("_dense")) is None:
            with torch.inference_mode(False):
                dense = self.expand(0, self.out_features, torch.float32).view(self.shape)
            if has_values(dense):
                vars(self)["_dense"] = dense
        return dense

    def rewritten(self, values: Tensor) -> "Contents":
        """With these dense values, in 8 bits. Itself, if they are its own in their dtype."""
        values = values.flatten(self.data.dim())
        if self.data.is_meta or not (sign := self._sign_of_change(values)):
            return self
        turn = min(self.turn, self.turn + sign)
        experts = [self] if values.dim() == 2 else map(self._expert, range(len(values)))
        matrices = [
            changed(expert.matrix, partial(expert._change, own), turn)
            for expert, own in zip(experts, values.view(-1, *values.shape[-2:]), strict=True)
        ]
        data = torch.stack([m.data for m in matrices]) if values.dim() == 3 else matrices[0].data
        return replace(self, data=data, format=matrices[0].format, turn=self.turn + sign)

    def _expert(self, index: int) -> "Contents":
        return replace(self, data=self.data[index])

    def _sign_of_change(self, values: Tensor) -> int:
        rows = values.flatten(0, -2)
        for part in row_slices(*rows.shape) if rows.numel() else ():
            if not torch.equal(rows[part], old := self.expand(part.start, part.stop, rows.dtype)):
                return -1 if (rows[part] - old).sum() < 0 else 1
        return 0

    def _change(self, values: Tensor, rows: slice, _: Tensor) -> Tensor:
        """Of the stored rows. To equal the old value in a narrow dtype is no change."""
        old, new = self.expand(rows.start, rows.stop, torch.float32), values[rows]
        change = torch.where(new == old.to(new.dtype), 0, new.float() - old)
        if self.column_grid:
            change = transpose_runs(change, self.column_grid)
        return change if self.signs is None else hadamard(change * self.signs, self.block_size)


def transpose_runs(x: Tensor, grid: tuple[int, int]) -> Tensor:
    runs = x.unflatten(-1, (*grid, x.shape[-1] // (grid[0] * grid[1])))
    return runs.transpose(-3, -2).flatten(-3)
