"""The packed ops in ONNX, with ONNX Runtime's `MatMulNBits` for every format."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._core.lowering import ONNX_FORMS
from ...packed import PackedMatrix, activate, hadamard, round_to_int8
from .indices import rows_at
from .weights import GROUP, Weights, weights_of


def _prepared(x: Tensor, activations: str, signs: Tensor | None, block_size: int) -> Tensor:
    x = x.float() if signs is None else hadamard(x.float() * signs, block_size)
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
    inputs = _prepared(x, activations, signs, block_size)
    matrices = map(PackedMatrix, data, formats, out_features)
    return [
        _product(inputs, weights_of(matrix), own_bias, activations).to(x.dtype)
        for matrix, own_bias in zip(matrices, bias, strict=True)
    ]


def _linear(
    x: Tensor, data: Tensor, format: str, out_features: int, bias: Tensor | None, **options: Any
) -> Tensor:
    return _project(x, [data], [format], [out_features], [bias], **options)[0]


def _mlp(x: Tensor, activations: str, **given: Any) -> Tensor:
    def product(part: str, inputs: Tensor) -> Tensor:
        weights = weights_of(_matrix(part, given))
        return _product(inputs, weights, given[f"{part}_bias"], activations)

    inputs = _prepared(x, activations, given["signs"], given["block_size"])
    hidden = _activated(product("gate", inputs), product("up", inputs), given)
    hidden = _prepared(hidden, activations, given["down_signs"], given["down_block_size"])
    return product("down", hidden).to(x.dtype)


def _experts(x: Tensor, indices: Tensor, weights: Tensor, activations: str, **given: Any) -> Tensor:
    """One wide MLP of all the experts, in which those that a token did not choose weigh nothing."""
    count = given["gate_data"].shape[0]
    inputs = _prepared(x, activations, None, 0)
    gate, up = (
        _product(inputs, weights_of(_matrix(part, given)), None, activations)
        for part in ("gate", "up")
    )
    hidden = _prepared(_activated(gate, up, given), activations, None, 0).unflatten(1, (count, -1))
    shares = (rows_at(torch.eye(count), indices) * weights.float()[..., None]).sum(1)[..., None]
    hidden = (hidden * shares).where(shares != 0, 0).flatten(1)
    down = weights_of(_matrix("down", given), experts_axis=1)
    return _product(hidden, down, None, activations).to(x.dtype)


def _matrix(part: str, given: dict[str, Any]) -> PackedMatrix:
    outputs = given["out_features" if part == "down" else "hidden_features"]
    return PackedMatrix(given[f"{part}_data"], given[f"{part}_format"], outputs)


def _activated(gate: Tensor, up: Tensor, given: dict[str, Any]) -> Tensor:
    return activate(gate, up, given["activation"], given["beta"], given["linear_beta"])


def _embedding(
    indices: Tensor,
    data: Tensor,
    format: str,
    num_embeddings: int,
    dtype: torch.dtype,
    signs: Tensor | None,
    block_size: int,
) -> Tensor:
    table = weights_of(PackedMatrix(data, format, num_embeddings), bits=8)
    levels = rows_at(table.codes, indices).float() - table.zero
    rows = levels * rows_at(table.scales, indices)[..., None]
    if table.minimums is not None:
        rows = rows + rows_at(table.minimums, indices)[..., None]
    rows = rows.flatten(-2)
    return (rows if signs is None else hadamard(rows, block_size) * signs).to(dtype)


ONNX_FORMS.update(
    packed_linear=_linear,
    packed_project=_project,
    packed_mlp=_mlp,
    packed_experts=_experts,
    packed_embedding=_embedding,
)
