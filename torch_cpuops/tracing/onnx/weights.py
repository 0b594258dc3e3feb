"""Packed matrices as the constants of an ONNX graph. Every weight keeps its exact value.

A trace sees no values. So it records one op for a matrix, which the exporter translates into
constants that are filled in once it has attached the model's tensors.
"""

from functools import cache, partial
from typing import Any, NamedTuple

import torch
from onnxscript import ir, opset18
from torch import Tensor
from torch.onnx._internal.exporter._torchlib._torchlib_registry import onnx_impl

from ...packed import R8, PackedMatrix, check_header, describe, factors_of, row_slices, split_rows

GROUP = 32  # inputs that share an int8 scale
_TYPES = {
    torch.float32: ir.DataType.FLOAT,
    torch.uint8: ir.DataType.UINT8,
    torch.int8: ir.DataType.INT8,
}


class Weights(NamedTuple):
    """`scale * (code - zero) + minimum`, with a scale and a minimum for each span of codes."""

    bits: int
    zero: int
    codes: Tensor  # uint8 [N, spans, bytes of a span]
    scales: Tensor  # [N, spans]
    minimums: Tensor | None = None


def weights_of(matrix: PackedMatrix, bits: int | None = None, experts_axis: int = 0) -> Weights:
    """As `MatMulNBits` takes them. A stack's experts are joined along outputs (0) or inputs (1)."""
    levels = describe(matrix.format).levels
    bits = bits or next(bits for bits in (2, 4, 8) if max(levels) - min(levels) < 2**bits)
    return Weights(bits, -min(levels), *_weights(*matrix, bits, experts_axis))


def r8_weights_of(matrix: PackedMatrix) -> list[Tensor]:
    """Its int8 codes as `[K, N]`, its rows' scales and its columns' factors."""
    return _weights(*matrix, 8, 0)


@torch.library.custom_op("cpuops_onnx::weights", mutates_args=())
def _weights(data: Tensor, format: str, outputs: int, bits: int, experts_axis: int) -> list[Tensor]:
    if format == R8:
        return _decoded_r8(PackedMatrix(data, format, outputs))
    experts = [PackedMatrix(row, format, outputs) for row in torch.atleast_2d(data)]
    return _joined([_decoded(expert, bits) for expert in experts], experts_axis)


@_weights.register_fake
def _fake(data: Tensor, format: str, outputs: int, bits: int, experts_axis: int) -> list[Tensor]:
    if format == R8:
        inputs = PackedMatrix(data, format, outputs).in_features
        floats = [data.new_empty(size, dtype=torch.float32) for size in (outputs, inputs)]
        return [data.new_empty(inputs, outputs, dtype=torch.int8), *floats]
    row = describe(format)
    fields = data.new_empty(row.halves).float(), data.new_empty(row.bytes).int()
    scales, minimums = row.scales(*fields)
    span = min(row.block_weights // len(scales), GROUP)
    shape = [outputs, PackedMatrix(data, format, outputs).in_features // span]
    shape[experts_axis] *= data.shape[:-1].numel()
    floats = [data.new_empty(shape, dtype=torch.float32) for _ in range(1 + (minimums is not None))]
    return [data.new_empty(*shape, span * bits // 8), *floats]


def _decoded(matrix: PackedMatrix, bits: int) -> list[Tensor]:
    check_header(matrix)
    zero, parts = -min(describe(matrix.format).levels), []
    for rows in row_slices(matrix.out_features, matrix.in_features):
        levels, *floats = split_rows(matrix, torch.arange(rows.start, rows.stop))
        span = min(levels.shape[-1], GROUP)
        fields = (levels + zero).to(torch.uint8).flatten(1).unflatten(1, (-1, span))
        codes = fields[..., :: 8 // bits].clone()
        for place in range(1, 8 // bits):
            codes |= fields[..., place :: 8 // bits] << place * bits
        repeats = levels.shape[-1] // span
        parts.append(
            [codes, *(f.flatten(1).repeat_interleave(repeats, 1) for f in floats if f is not None)]
        )
    return _joined(parts, 0)


def _decoded_r8(matrix: PackedMatrix) -> list[Tensor]:
    check_header(matrix)
    parts = []
    for rows in row_slices(matrix.out_features, matrix.in_features):
        levels, scales, _ = split_rows(matrix, torch.arange(rows.start, rows.stop))
        parts.append([levels.flatten(1).to(torch.int8), scales.flatten()])
    codes, scales = _joined(parts, 0)
    return [codes.T.contiguous(), scales, factors_of(matrix)]


def _joined(parts: list[list[Tensor]], axis: int) -> list[Tensor]:
    return [torch.cat(tensors, axis) for tensors in zip(*parts, strict=True)]


@onnx_impl(torch.ops.cpuops_onnx.weights.default, trace_only=True)
def _translate(data: Any, format: str, outputs: int, bits: int, experts_axis: int) -> list[Any]:
    while (step := data.producer()) is not None and step.op_type == "Identity":
        data = step.inputs[0]
    options = (format, outputs, bits, experts_axis)

    @cache
    def tensors() -> list[Tensor]:
        if data.const_value is None:
            raise ValueError(
                "ONNX export needs each packed matrix to be held by the model, "
                "but one is an input or is computed in its forward"
            )
        return _weights(data.const_value.raw, *options)

    results, constants = [], data.graph.initializers
    parts = ("codes", "scales", "factors" if format == R8 else "minimums")
    for i, like in enumerate(
        _fake(torch.empty(list(data.shape), dtype=torch.uint8, device="meta"), *options)
    ):
        name = f"{data.name}_{parts[i]}_{bits}_{experts_axis}"
        if name not in constants:
            dtype = _TYPES[like.dtype]
            values = partial(lambda i: ir.Tensor(tensors()[i].numpy()), i)
            lazy = ir.LazyTensor(values, dtype, ir.Shape(like.shape), name=name)
            constants[name] = ir.val(name, dtype, lazy.shape, const_value=lazy)
        results.append(opset18.Identity(constants[name]))
    return results
