"""`packed_experts` as PyTorch calls, and its fakes."""

from typing import Any

import torch
from torch import Tensor

from .._core.checks import (
    check_float,
    check_integer,
    check_rank,
    check_shape,
    check_tensor,
    has_values,
)
from .._core.composite import fake_gradients, register_fake, widen, without_autocast
from .composite import as_autocast_does, check_activations, linear
from .curves import Curve
from .matrix import PackedMatrix, check_size, first_expert

PARTS = "gate", "up", "down"
Stacks = tuple[PackedMatrix | None, PackedMatrix, PackedMatrix]
Biases = tuple[Tensor | None, ...]


def experts(
    x: Tensor,
    stacks: Stacks,
    biases: Biases,
    indices: Tensor,
    weights: Tensor,
    curve: Curve,
    activations: str,
) -> Tensor:
    _check(x, stacks, biases, indices, weights, curve, activations)
    for part, bias in zip(PARTS, biases, strict=True):
        if bias is not None and bias.requires_grad and torch.is_grad_enabled():
            raise ValueError(f"{part}_bias requires a gradient, which packed_experts does not give")
    x = as_autocast_does(x)
    biases = tuple(None if bias is None else as_autocast_does(bias) for bias in biases)
    count, is_known = stacks[1].data.shape[0], has_values(indices)
    if is_known and (outside := indices[(indices < 0) | (indices >= count)]).numel():
        raise IndexError(f"indices must be from 0 to {count - 1}, got {int(outside[0])}")
    numbers = torch.arange(count, device=x.device)
    indices = numbers.index_select(0, indices.flatten()).view(indices.shape)  # checks a traced one

    def mlp(expert: int, rows: Tensor) -> Tensor:
        *hidden, down = (
            (stack._replace(data=stack.data[expert]), None if bias is None else bias[expert])
            for stack, bias in zip(stacks, biases, strict=True)
            if stack is not None
        )
        values = curve(*(linear(rows, *layer, activations, None, 0) for layer in hidden))
        return linear(values, *down, activations, None, 0)

    with without_autocast(x):
        wide = widen(x)
        nothing = wide[:, :0].sum(1)[:, None, None]  # zeros through which `x` has a gradient
        results = nothing.expand(*indices.shape, stacks[2].out_features)
        # A trace cannot know who goes where, so each expert takes every token.
        for expert in indices.unique().tolist() if is_known else range(count):
            is_chosen = (indices == expert)[..., None]
            # Masked on the way in too, or one expert's NaN would reach every token's gradient.
            rows = torch.where(is_chosen.any(1), wide, 0)
            results = torch.where(is_chosen, mlp(expert, rows)[:, None], results)
        terms = results * weights[..., None]
        total = terms[:, :0].sum(1)
        for term in terms.unbind(1):
            total = total + term
        return total.to(x.dtype)


def _check(
    x: Tensor,
    stacks: Stacks,
    biases: Biases,
    indices: Tensor,
    weights: Tensor,
    curve: Curve,
    activations: str,
) -> None:
    check_float("x", x)
    check_rank("x", x, 2, "[T, K]")
    for part, stack in zip(PARTS, stacks, strict=True):
        if stack is not None:
            check_size(first_expert(f"{part}_data", stack), beside=x)
    check_experts(stacks, biases, curve)
    if x.shape[1] != stacks[1].in_features:
        raise ValueError(
            f"x must have the weight's {stacks[1].in_features} features in its last axis, "
            f"got {list(x.shape)}"
        )
    check_tensor("indices", indices, beside=x)
    check_integer("indices", indices)
    check_rank("indices", indices, 2, "[T, top_k]")
    check_shape("indices", indices, [x.shape[0], indices.shape[1]], "[T, top_k]")
    check_float("weights", weights, beside=x)
    check_shape("weights", weights, indices.shape, "[T, top_k]")
    check_activations(activations)


def check_experts(stacks: Stacks, biases: Biases, curve: Curve) -> None:
    curve.check()
    if stacks[0] is None and (biases[0] is not None or curve.has_clamps):
        raise ValueError(
            "experts without a gate take no gate_bias, alpha, gate_limit, up_limit or up_offset"
        )
    shaped = [stacks[1] if stack is None else stack for stack in stacks]
    gate, up, down = ([s.data.shape[0], s.out_features, s.in_features] for s in shaped)
    if up != gate or down[::2] != gate[:2]:
        raise ValueError(
            "gate_data and up_data must hold one shape [E, H, K] and down_data [E, N, H], "
            f"got {gate}, {up} and {down}"
        )
    for part, bias, shape in zip(PARTS, biases, (gate, up, down), strict=True):
        if bias is not None:
            check_float(f"{part}_bias", bias, beside=stacks[1].data)
            check_shape(f"{part}_bias", bias, shape[:2], "[E, outputs]")


@register_fake("cpuops::packed_experts")
def _fake(
    x: Tensor,
    gate_data: Tensor | None,
    up_data: Tensor,
    down_data: Tensor,
    gate_format: str,
    up_format: str,
    down_format: str,
    hidden_features: int,
    out_features: int,
    indices: Tensor,
    weights: Tensor,
    activation: str = "silu",
    beta: float = 4.0,
    linear_beta: float | None = 25.0,
    activations: str = "int8",
    gate_bias: Tensor | None = None,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    *clamps: Any,
) -> Tensor:
    stacks = (
        None if gate_data is None else PackedMatrix(gate_data, gate_format, hidden_features),
        PackedMatrix(up_data, up_format, hidden_features),
        PackedMatrix(down_data, down_format, out_features),
    )
    curve = Curve(activation, beta, linear_beta, *clamps)
    _check(x, stacks, (gate_bias, up_bias, down_bias), indices, weights, curve, activations)
    return x.new_empty(x.shape[0], out_features)


@register_fake("cpuops::packed_experts_backward")
def _fake_backward(_grad: Tensor, x: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    return fake_gradients(x, arguments[9])
