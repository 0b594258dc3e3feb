"""A matrix in the kernels' layout, which csrc/kernels/linear/linear.h describes."""

import ctypes
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, zip_longest
from typing import NamedTuple

import torch
from torch import Tensor

from .._core.checks import check_dtype, has_values
from .._core.composite import register_fake
from .._core.dispatch import call
from .._core.library import ops
from .formats import R8, TERNARY, bit_fields, describe
from .r8 import SCALE_BYTES

_HEADER_BYTES = 64
_OUTPUTS, _HINT = slice(8, 16), 24  # in the header
_TILE = 16
_STRIP = 64
_GROUP = 32
_R8_ROW_FIELDS = 8  # bytes: its scale and the sum of its codes
_SLICE_WEIGHTS = 1 << 21


class PackedMatrix(NamedTuple):
    """A matrix as `packed_linear` takes it. `data` starts with its layout version and its shape.

    A stack of experts has one such matrix in each row of `data`.
    """

    data: Tensor
    format: str
    out_features: int

    @property
    def in_features(self) -> int:
        rows, size = _padded(self.out_features), self.data.shape[-1] - _HEADER_BYTES
        if self.format == R8:  # each input has a float, and each group of them its codes
            size -= rows * _R8_ROW_FIELDS
            groups = -(-size // (_GROUP * (rows + 4)))
            return (size - groups * _GROUP * rows) // 4
        block = describe(self.format)
        return size // (rows * block.block_bytes) * block.block_weights


def pack(blocks: Tensor, format: str) -> PackedMatrix:
    """Rearrange GGUF's blocks for the kernels, on the blocks' device. 3-D blocks make a stack."""
    if isinstance(blocks, Tensor) and blocks.dim() == 3:
        return pack_stack(blocks, len(blocks), format)
    outputs, _ = check_blocks(blocks, format)
    source = blocks if blocks.is_meta else blocks.cpu()
    data = ops.packed_pack(source, format)
    return PackedMatrix(data.to(blocks.device), format, outputs)


def pack_stack(experts: Iterable[Tensor], count: int, format: str) -> PackedMatrix:
    """Takes the blocks of one expert at a time, so that the whole never exists twice."""
    check_stackable(format)
    matrices = (pack(blocks, format) for blocks in experts)
    if count < 1 or (first := next(matrices, None)) is None:
        raise ValueError("a stack must have at least one expert")
    stack = first._replace(data=_large_bytes(count, first.data))
    for number, (row, matrix) in enumerate(zip_longest(stack.data, chain([first], matrices))):
        if row is None or matrix is None:
            found = "more" if row is None else number
            raise ValueError(f"count is {count}, but there are {found} experts")
        shape, expected = ([m.out_features, m.in_features] for m in (matrix, first))
        if shape != expected:
            raise ValueError(f"expert {number} has shape {shape}, but expert 0 has {expected}")
        row.copy_(matrix.data)
    return stack


def pack_rows(
    blocks_of: Callable[[slice], Tensor], outputs: int, inputs: int, format: str
) -> PackedMatrix:
    """As `pack` on a CPU, but asks for a slice of rows at a time, so none exists twice."""
    check_stackable(format)
    data = ops._empty_bytes([_packed_bytes(format, outputs, inputs)])
    code_bytes = inputs * sum(describe(format).planes) // 8  # of a row

    def sections(matrix: PackedMatrix) -> list[Tensor]:
        """The codes and the scales. Each has whole tiles in the order of their rows."""
        body, count = matrix.data[_HEADER_BYTES:], _padded(matrix.out_features)
        return [each.view(count, -1) for each in body.tensor_split([count * code_bytes])]

    result, is_ternary = PackedMatrix(data, format, outputs), True
    for rows in row_slices(outputs, inputs, 8 * _SLICE_WEIGHTS):
        part = pack(blocks_of(rows), format)
        is_ternary &= bool(part.data[_HINT])
        for whole, own in zip(sections(result), sections(part), strict=True):
            place = whole[rows.start :][: len(own)].view(own.shape)
            ctypes.memmove(place.data_ptr(), own.data_ptr(), own.numel())  # safe after a fork
    data[:_HEADER_BYTES] = part.data[:_HEADER_BYTES]
    data[_OUTPUTS].view(torch.int64)[0], data[_HINT] = outputs, is_ternary
    return result


def check_stackable(format: str) -> None:
    if format == R8:
        raise ValueError("a stack of experts cannot hold R8: use Q8_0")


def _large_bytes(count: int, like: Tensor) -> Tensor:
    """On a CPU in huge pages, as the ops' results are: the products read it faster."""
    if not (like.is_cpu and has_values(like)):
        return like.new_empty(count, like.shape[0])
    return ops._empty_bytes([count, like.shape[0]])


def unpack(matrix: PackedMatrix) -> Tensor:
    """The blocks that `matrix` was made from."""
    check_is_packed(matrix)
    data, format, outputs = matrix
    check_dtype("data", data, torch.uint8)
    if data.dim() == 2:
        return torch.stack([unpack(matrix._replace(data=row)) for row in data])
    source = data if data.is_meta else data.cpu()
    return call(ops.packed_unpack.default, source, format, outputs).to(data.device)


def row_slices(rows: int, columns: int, weights: int = _SLICE_WEIGHTS) -> Iterator[slice]:
    """Cut a matrix into slices that are small enough to expand. There is always at least one."""
    step = max(weights // max(columns, 1) // _STRIP, 1) * _STRIP
    for first in range(0, max(rows, 1), step):
        yield slice(first, min(first + step, rows))


def blocks_shape(format: str, outputs: int, inputs: int) -> tuple[int, int]:
    if format == R8:
        return outputs + 1, SCALE_BYTES + inputs
    row = describe(format)
    return outputs, inputs // row.block_weights * row.block_bytes


def check_blocks(blocks: Tensor, format: str) -> tuple[int, int]:
    """Returns the shape of the matrix that they hold."""
    row = describe(format)
    check_dtype("blocks", blocks, torch.uint8)
    if format == R8:
        if blocks.dim() != 2 or blocks.shape[0] < 1 or blocks.shape[1] < SCALE_BYTES:
            raise ValueError(f"blocks must have shape [N + 1, 4 + K], got {list(blocks.shape)}")
        return blocks.shape[0] - 1, blocks.shape[1] - SCALE_BYTES
    if blocks.dim() != 2 or blocks.shape[1] % row.block_bytes:
        raise ValueError(
            f"blocks must have shape [N, K / {row.block_weights} * {row.block_bytes}], "
            f"got {list(blocks.shape)}"
        )
    return blocks.shape[0], blocks.shape[1] // row.block_bytes * row.block_weights


def check_is_packed(matrix: PackedMatrix) -> None:
    if not isinstance(matrix, PackedMatrix):
        kind = type(matrix).__name__
        raise TypeError(f"matrix must be a PackedMatrix from packed.pack, got {kind}")


def check_size(matrix: PackedMatrix, beside: Tensor | None = None) -> None:
    """All that can be checked without reading the data."""
    data, format, outputs = matrix
    check_dtype("data", data, torch.uint8, beside=beside)
    if (
        outputs < 0
        or data.dim() != 1
        or matrix.in_features < 0
        or data.shape[0] != _packed_bytes(format, outputs, matrix.in_features)
    ):
        raise ValueError(
            f"data must come from packed.pack of {outputs} rows, "
            f"got bytes of shape {list(data.shape)}"
        )


def first_expert(name: str, stack: PackedMatrix) -> PackedMatrix:
    check_dtype(name, stack.data, torch.uint8)
    check_stackable(stack.format)
    if stack.data.dim() != 2 or stack.data.shape[0] == 0:
        raise ValueError(
            f"{name} must come from packed.pack of at least one expert, "
            f"got bytes of shape {list(stack.data.shape)}"
        )
    return stack._replace(data=stack.data[0])


def check_header(matrix: PackedMatrix) -> None:
    data, format, outputs = matrix
    if not has_values(data):
        return
    numbers = [(1, 4), (outputs, 8), (matrix.in_features, 8)]
    start = b"PQ2T" + b"".join(n.to_bytes(size, "little", signed=True) for n, size in numbers)
    name = ("" if format == TERNARY else format).encode().ljust(15, b"\0")
    expected = torch.tensor([*start, *name], dtype=torch.uint8, device=data.device)
    if not torch.equal(torch.cat([data[:24], data[25:40]]), expected):  # between them lies a hint
        raise ValueError(
            "data must come from packed.pack, with the header of layout version 1 for a "
            f"{outputs} x {matrix.in_features} {format} matrix, got another"
        )


def dense_rows(matrix: PackedMatrix, rows: Tensor) -> Tensor:
    """Float32 `[len(rows), K]`, decoded with PyTorch calls on any device. R8's stay rotated."""
    levels, scales, minimums = split_rows(matrix, rows)
    weights = levels * scales[..., None]
    return (weights if minimums is None else weights + minimums[..., None]).flatten(1)


def split_rows(matrix: PackedMatrix, rows: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
    """Levels `[len(rows), blocks, spans, weights of a span]`, and each span's scale and minimum."""
    format, inputs, count = describe(matrix.format), matrix.in_features, rows.shape[0]
    tiles, bits = _padded(matrix.out_features) // _TILE, sum(format.planes)
    tile, lane = rows // _TILE, rows % _TILE
    groups = -(-inputs // _GROUP)
    body, code_bytes = matrix.data[_HEADER_BYTES:], tiles * _TILE * groups * _GROUP * bits // 8

    lines = body[:code_bytes].reshape(tiles, groups, bits, _TILE, 4)[tile, :, :, lane]
    low, *high = (
        bit_fields(plane, width, 3).flatten(2)
        for plane, width in zip(lines.split(list(format.planes), 2), format.planes, strict=True)
    )
    codes = low | high[0] << format.planes[0] if high else low
    levels = torch.tensor(format.levels, dtype=torch.float32, device=body.device)[codes.int()]
    if matrix.format == R8:
        fields = _floats(body[code_bytes:], tiles * 2 * _TILE).view(tiles, 2, _TILE)
        return levels.flatten(1)[:, None, None, :inputs], fields[tile, 0, lane][:, None, None], None

    blocks, half_bytes = inputs // format.block_weights, 2 * format.halves * _TILE
    fields = body[code_bytes:].reshape(tiles, blocks, format.scale_bytes * _TILE)
    pairs = fields[..., :half_bytes].unflatten(2, (format.halves, _TILE, 2))[tile, :, :, lane]
    halves = (pairs[..., 0].short() | pairs[..., 1].short() << 8).view(torch.float16).float()
    singles = fields[..., half_bytes:].unflatten(2, (format.bytes, _TILE))[tile, :, :, lane]
    scales, minimums = format.scales(halves, singles.int())

    spans = scales.shape[-1]
    return levels.view(count, blocks, spans, format.block_weights // spans), scales, minimums


def factors_of(matrix: PackedMatrix) -> Tensor:
    """Those of an R8 matrix's columns."""
    inputs = matrix.in_features
    return _floats(matrix.data[matrix.data.shape[0] - 4 * inputs :], inputs)


def _floats(data: Tensor, count: int) -> Tensor:
    """The copy is aligned, wherever the bytes lie."""
    if count == 0:
        return data.new_empty(0, dtype=torch.float32)
    return data[: 4 * count].clone().view(torch.float32)


def _padded(outputs: int) -> int:
    return (max(outputs, 1) + _STRIP - 1) // _STRIP * _STRIP


def _packed_bytes(format: str, outputs: int, inputs: int) -> int:
    rows = _padded(outputs)
    if format == R8:
        return _HEADER_BYTES + rows * (-(-inputs // _GROUP) * _GROUP + _R8_ROW_FIELDS) + 4 * inputs
    return _HEADER_BYTES + rows * blocks_shape(format, outputs, inputs)[1]


@register_fake("cpuops::packed_pack")
def _fake_pack(blocks: Tensor, format: str) -> Tensor:
    return blocks.new_empty(_packed_bytes(format, *check_blocks(blocks, format)))


@register_fake("cpuops::packed_unpack")
def _fake_unpack(data: Tensor, format: str, out_features: int) -> Tensor:
    matrix = PackedMatrix(data, format, out_features)
    check_size(matrix)
    return data.new_empty(blocks_shape(format, out_features, matrix.in_features))
