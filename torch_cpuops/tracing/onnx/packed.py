"""The packed ops in ONNX: `MatMulInteger` for R8, else ONNX Runtime's `MatMulNBits`."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._core.lowering import ONNX_FORMS
from ...packed import R8, Curve, PackedMatrix, hadamard, rotate, rotate_transposed, round_to_int8
from .indices import rows_at
from .weights import GROUP, Weights, r8_weights_of, weights_of


def _rounded(x: Tensor, activations: str) -> Tensor:
    return round_to_int8(x) if activations == "int8" else x


def _product(x: Tensor, weights: Weights, bias: Tensor | None, activations: str) -> Tensor:
    bits, zero, codes, scales, minimums = weights
    (outputs, spans), span = scales.shape, codes.shape[2] * 8 // bits
    inputs = [x, codes, scales]
    if zero != 2 ** (bits - 1):
        byte = sum(zero << shift for shift in range(0, 8, bits))
        inputs.append(codes.new_full((outputs, (spans * bits + 7) // 8), byte))
    # Level 4 lets the runtime round each span to int8, which changes nothing if we just have.
    level = 4 if activations == "int8" and span == GROUP else 1
    sizes = {"K": spans * span, "N": outputs, "bits": bits, "block_size": span}
    out = torch.onnx.ops.symbolic(
        "com.microsoft::MatMulNBits",
        inputs,
        {**sizes, "accuracy_level": level},
        dtype=torch.float32,
        shape=(*x.shape[:-1], outputs),
        version=1,
    )
    if minimums is not None:
        out = out + F.linear(x.unflatten(-1, (spans, span)).sum(-1), minimums)
    return out if bias is None else out + bias.float()


def _r8_product(x: Tensor, matrix: PackedMatrix, bias: Tensor | None, activations: str) -> Tensor:
    codes, scales, factors = r8_weights_of(matrix)
    x = rotate(x, factors)
    if activations == "int8":
        step = x.abs().amax(-1, keepdim=True) / 127
        shifted = (x / torch.where(step > 0, step, 1)).round() + 128
        sums = torch.onnx.ops.symbolic(
            "MatMulInteger",
            [shifted.to(torch.uint8), codes, codes.new_full((), 128, dtype=torch.uint8)],
            dtype=torch.int32,
            shape=(*x.shape[:-1], matrix.out_features),
        )
        out = sums.float() * scales * step
    else:
        out = x @ codes.float() * scales
    return out if bias is None else out + bias.float()


def _products(
    x: Tensor,
    layers: Iterable[tuple[PackedMatrix, Tensor | None]],
    activations: str,
    signs: Tensor | None,
    block_size: int,
) -> list[Tensor]:
    x = x.float() if signs is None else hadamard(x.float() * signs, block_size)
    rounded = _rounded(x, activations)  # the exporter drops it if it is unused
    return [
        _r8_product(x, matrix, bias, activations)
        if matrix.format == R8
        else _product(rounded, weights_of(matrix), bias, activations)
        for matrix, bias in layers
    ]


def _project(
    x: Tensor,
    data: list[Tensor],
    formats: list[str],
    out_features: list[int],
    bias: list[Tensor | None],
    activations: str,
    signs: Tensor | None,
    block_size: int,
) -> list[Tensor]:
    layers = zip(map(PackedMatrix, data, formats, out_features), bias, strict=True)
    return [out.to(x.dtype) for out in _products(x, layers, activations, signs, block_size)]


def _linear(
    x: Tensor, data: Tensor, format: str, out_features: int, bias: Tensor | None, **options: Any
) -> Tensor:
    return _project(x, [data], [format], [out_features], [bias], **options)[0]


def _mlp(x: Tensor, activations: str, **given: Any) -> Tensor:
    gate, up, down = (
        (_matrix(part, given), given[f"{part}_bias"]) for part in ("gate", "up", "down")
    )
    gates, ups = _products(x, [gate, up], activations, given["signs"], given["block_size"])
    rotation = given["down_signs"], given["down_block_size"]
    return _products(_curve(given)(gates, ups), [down], activations, *rotation)[0].to(x.dtype)


def _experts(x: Tensor, indices: Tensor, weights: Tensor, activations: str, **given: Any) -> Tensor:
    """One wide MLP of all the experts, in which those that a token did not choose weigh nothing."""
    count = given["up_data"].shape[0]
    inputs = _rounded(x.float(), activations)

    def projected(part: str) -> Tensor:
        bias = None if given[f"{part}_bias"] is None else given[f"{part}_bias"].flatten()
        return _product(inputs, weights_of(_matrix(part, given)), bias, activations)

    parts = ["up"] if given["gate_data"] is None else ["gate", "up"]
    hidden = _rounded(_curve(given)(*map(projected, parts)), activations).unflatten(1, (count, -1))
    shares = (rows_at(torch.eye(count), indices) * weights.float()[..., None]).sum(1)
    hidden = (hidden * shares[..., None]).where(shares[..., None] != 0, 0).flatten(1)
    down = weights_of(_matrix("down", given), experts_axis=1)
    bias = None if given["down_bias"] is None else shares @ given["down_bias"].float()
    return _product(hidden, down, bias, activations).to(x.dtype)


def _matrix(part: str, given: dict[str, Any]) -> PackedMatrix:
    outputs = given["out_features" if part == "down" else "hidden_features"]
    return PackedMatrix(given[f"{part}_data"], given[f"{part}_format"], outputs)


def _curve(given: dict[str, Any]) -> Curve:
    return Curve(**{name: given[name] for name in Curve._fields if name in given})


def _embedding(
    indices: Tensor,
    data: Tensor,
    format: str,
    num_embeddings: int,
    dtype: torch.dtype,
    signs: Tensor | None,
    block_size: int,
) -> Tensor:
    rows = _rows(PackedMatrix(data, format, num_embeddings), indices)
    return (rows if signs is None else hadamard(rows, block_size) * signs).to(dtype)


def _rows(matrix: PackedMatrix, indices: Tensor) -> Tensor:
    if matrix.format == R8:
        codes, scales, factors = r8_weights_of(matrix)
        rows = rows_at(codes.T, indices).float() * rows_at(scales[:, None], indices)
        return rotate_transposed(rows, factors)
    table = weights_of(matrix, bits=8)
    levels = rows_at(table.codes, indices).float() - table.zero
    rows = levels * rows_at(table.scales, indices)[..., None]
    if table.minimums is not None:
        rows = rows + rows_at(table.minimums, indices)[..., None]
    return rows.flatten(-2)


ONNX_FORMS.update(
    packed_linear=_linear,
    packed_project=_project,
    packed_mlp=_mlp,
    packed_experts=_experts,
    packed_embedding=_embedding,
)
