"""Chooses each tensor's type, and makes its bytes a slice of rows at a time."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..._core.checks import check_choice
from ...models import grouped_order
from ...packed import (
    FILE_TYPES,
    FINE,
    R8,
    TERNARY,
    Contents,
    Mixture,
    PackedTensor,
    describe,
    drawn_floats,
    is_slightly_changed,
    quantize,
    rounded,
    row_slices,
    unpack,
)
from ..architectures import Architecture
from ..blocks import to_q2_0
from ..reader import check_finite
from ..tensor_types import FLOAT_DTYPES, Q2_0_ID, TYPES
from .container import Encoded
from .sources import Weight

_FILE_TYPES = {"F32": 0, "F16": 1, "BF16": 32, R8: FILE_TYPES[FINE], **FILE_TYPES}
_TYPE_IDS = {kind.name: type_id for type_id, kind in TYPES.items()} | {TERNARY: Q2_0_ID}
# Small, and too sensitive to round; or read by llama.cpp as floats alone.
_ALWAYS_F32 = ("ffn_gate_inp", "position_embd", "token_types", "cls.")
_SAMPLE_WEIGHTS = 1 << 16


def check_file_format(format: str | None) -> None:
    if format is not None:
        check_choice("format", format, *_FILE_TYPES)


def format_metadata(format: str | None) -> dict[str, int]:
    """Without a `file_type`, llama.cpp goes by the tensors."""
    file_type = {} if format is None else {"general.file_type": _FILE_TYPES[format]}
    return {"general.quantization_version": 2, **file_type}


class Encoder:
    def __init__(
        self,
        architecture: Architecture,
        config: Any,
        weights: dict[str, Weight],
        format: str | None,
    ) -> None:
        self._architecture, self._config, self._weights = architecture, config, weights
        self._wanted = _wanted_types(weights, FINE if format == R8 else format)
        # The packed matrices whose own blocks go into the file.
        self.kept: dict[str, Contents] = {
            name: weight.held.contents
            for name, weight in weights.items()
            if isinstance(weight.held, PackedTensor) and self._keeps_blocks(name, weight.held)
        }
        self.fine_tuned: list[str] = []  # those that stay in 8 bits, though fewer were asked for

    def encode(self, name: str) -> Encoded:
        weight, wanted = self._weights[name], self._wanted[name]
        if not weight.is_matrix:
            return _TYPE_IDS["F32"], [self._vector(weight)]
        if (contents := self.kept.get(name)) is not None:
            contents = contents.rewritten(weight.merged()) if weight.merged else contents
            kind, pieces = contents.format, self._own_blocks(weight, contents)
        else:
            values = weight.merged() if weight.merged else _exact(weight.held)
            target = wanted or _own_type(weight.held)
            is_float = target in FLOAT_DTYPES
            is_changed = bool(weight.merged) if is_float else _is_fine_tuned(values, target)
            kind = FINE if is_changed and not is_float else target
            pieces = (_round(rows, target, is_changed) for rows in self._slices(weight, values))
        if kind == FINE and wanted and _bits(wanted) < _bits(FINE):
            self.fine_tuned.append(name)
        return _TYPE_IDS[kind], pieces

    def is_grouped(self, name: str) -> bool | None:
        """Whether a kept matrix has transformers' order of value heads. None if it has no heads."""
        weight = self._weights[name]
        if self._value_heads(weight) is None:
            return None
        return not (weight.is_tiled or self.kept[name].column_grid)

    def _keeps_blocks(self, name: str, held: PackedTensor) -> bool:
        weight, wanted, contents = self._weights[name], self._wanted[name], held.contents
        if not held.is_whole or contents.format == R8 or wanted in FLOAT_DTYPES:
            return False
        if (
            wanted
            and _bits(wanted) < _bits(contents.format)
            and not (contents.format == FINE and _is_fine_tuned(_exact(held), wanted))
        ):
            return False
        # Heads that share a block cannot move apart.
        columns = self._block_order(weight, contents)
        block = describe(contents.format).block_weights
        return columns is None or held.shape[-1] // len(columns) % block == 0

    def _vector(self, weight: Weight) -> Tensor:
        values = (weight.merged() if weight.merged else weight.held).detach().float()
        if change := self._architecture.value_changes.get(weight.role):
            values = change.write(values)
        check_finite(values, None)
        return values[self._rows(weight, len(values))]

    def _own_blocks(self, weight: Weight, contents: Contents) -> Iterator[Tensor]:
        rows = self._rows(weight, contents.out_features)
        columns = self._block_order(weight, contents)
        for data in contents.data.view(-1, contents.data.shape[-1]):
            blocks = unpack(contents.matrix._replace(data=data))
            for part in row_slices(*contents.shape[-2:]):
                check_finite(piece := _in_order(blocks[rows[part]], columns), contents.format)
                yield to_q2_0(piece) if contents.format == TERNARY else piece

    def _slices(self, weight: Weight, values: Tensor) -> Iterator[Tensor]:
        rows, columns = self._rows(weight, values.shape[-2]), self._column_order(weight)
        for matrix in _matrices(values):
            for part in row_slices(*matrix.shape):
                yield _in_order(matrix[rows[part]], columns)

    def _rows(self, weight: Weight, count: int) -> Tensor:
        """The model's row for each of the file's."""
        rows, order = torch.arange(count), self._architecture.row_orders.get(weight.role)
        return rows if order is None else _in_order(rows, order(self._config).argsort())

    def _value_heads(self, weight: Weight) -> tuple[int, int] | None:
        """Only where the two orders differ."""
        heads_of = self._architecture.tiled_inputs.get(weight.role)
        heads = None if heads_of is None else heads_of(self._config)
        return None if heads is None or heads[0] in (1, heads[1]) else heads

    def _column_order(self, weight: Weight) -> Tensor | None:
        heads = None if weight.is_tiled else self._value_heads(weight)
        return None if heads is None else grouped_order(*heads).argsort()

    def _block_order(self, weight: Weight, contents: Contents) -> Tensor | None:
        stays = contents.column_grid or contents.signs is not None  # A key gives the latter's.
        return None if stays else self._column_order(weight)


def _wanted_types(weights: dict[str, Weight], format: str | None) -> dict[str, str | None]:
    """None where a tensor keeps its own."""
    shapes = {
        name: weight.held.shape
        for name, weight in weights.items()
        if weight.is_matrix and not weight.role.startswith(_ALWAYS_F32)
    }
    types: dict[str, str | None] = {name: format if name in shapes else "F32" for name in weights}
    if format is not None and format not in FLOAT_DTYPES:
        mixture = Mixture(format, shapes)
        for name, (*_, inputs) in shapes.items():
            types[name] = mixture.format_of(name, inputs) if _has_blocks(inputs) else None
    return types


def _own_type(held: Tensor) -> str:
    if isinstance(held, PackedTensor) and _has_blocks(held.shape[-1]):
        return FINE
    return next((name for name, dtype in FLOAT_DTYPES.items() if dtype == held.dtype), "F32")


def _has_blocks(inputs: int) -> bool:
    return inputs % describe(FINE).block_weights == 0


def _bits(type_name: str) -> float:
    kind = next(kind for kind in TYPES.values() if kind.name == type_name)
    return 8 * kind.block_bytes / kind.block_weights


def _exact(held: Tensor) -> Tensor:
    """A packed weight in half precision would round the rows that it gives."""
    if isinstance(held, PackedTensor):
        whole = PackedTensor.parameter(held.contents, torch.float32)
        return whole.as_strided(held.shape, held.stride(), held.storage_offset())
    return held.detach()


def _matrices(values: Tensor) -> tuple[Tensor, ...]:
    return values.unbind() if values.dim() == 3 else (values,)


def _is_fine_tuned(values: Tensor, format: str) -> bool:
    """Whether they were in `format` once, so that rounding them would undo a change since."""
    rows: Any = slice(None)
    if isinstance(values, PackedTensor):  # Only a sample is expanded.
        count, width = values.shape[-2:]
        rows = torch.arange(0, count, max(count * width // _SAMPLE_WEIGHTS, 1))
    return any(is_slightly_changed(matrix[rows], format) for matrix in _matrices(values))


def _round(rows: Tensor, type_name: str, is_changed: bool) -> Tensor:
    if type_name in FLOAT_DTYPES:
        dtype = FLOAT_DTYPES[type_name]
        check_finite(rows := drawn_floats(rows, dtype) if is_changed else rows.to(dtype), None)
        return rows
    return unpack(rounded(rows, type_name, True)) if is_changed else quantize(rows, type_name)


def _in_order(values: Tensor, order: Tensor | None) -> Tensor:
    """With the last axis cut into equal runs, and run `order[i]` in place `i`."""
    if order is None:
        return values
    return values.unflatten(-1, (len(order), -1))[..., order, :].flatten(-2)
