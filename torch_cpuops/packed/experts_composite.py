"""`packed_experts` as PyTorch calls, and its fakes."""

from typing import Any

import torch
from torch import Tensor

from .._core.checks import (
    check_choice,
    check_float,
    check_integer,
    check_rank,
    check_shape,
    check_tensor,
    has_values,
)
from .._core.composite import fake_gradients, register_fake, widen, without_autocast
from ..activations import gelu_and_mul, silu_and_mul, situ_glu
from .composite import as_autocast_does, check_activations, linear
from .matrix import PackedMatrix, check_size, first_expert

Stacks = tuple[PackedMatrix, PackedMatrix, PackedMatrix]  # gate, up and down


def experts(
    x: Tensor,
    stacks: Stacks,
    indices: Tensor,
    weights: Tensor,
    activation: str,
    beta: float,
    linear_beta: float | None,
    activations: str,
) -> Tensor:
    _check(x, stacks, indices, weights, activation, activations)
    x = as_autocast_does(x)
    count, is_known = stacks[0].data.shape[0], has_values(indices)
    if is_known and (outside := indices[(indices < 0) | (indices >= count)]).numel():
        raise IndexError(f"indices must be from 0 to {count - 1}, got {int(outside[0])}")
    numbers = torch.arange(count, device=x.device)
    indices = numbers.index_select(0, indices.flatten()).view(indices.shape)  # checks a traced one

    def product(part: int, expert: int, rows: Tensor) -> Tensor:
        matrix = PackedMatrix(stacks[part].data[expert], *stacks[part][1:])
        return linear(rows, matrix, None, activations, None, 0)

    def mlp(expert: int, rows: Tensor) -> Tensor:
        halves = product(0, expert, rows), product(1, expert, rows)
        return product(2, expert, activate(*halves, activation, beta, linear_beta))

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


def activate(gate: Tensor, up: Tensor, name: str, beta: float, linear_beta: float | None) -> Tensor:
    if name == "situ":
        return situ_glu(gate, up, beta=beta, linear_beta=linear_beta)
    if name == "silu":
        return silu_and_mul(gate, up)
    return gelu_and_mul(gate, up, approximate=name.removeprefix("gelu_"))


def _check(
    x: Tensor, stacks: Stacks, indices: Tensor, weights: Tensor, activation: str, activations: str
) -> None:
    check_float("x", x)
    check_rank("x", x, 2, "[T, K]")
    for name, stack in zip(("gate_data", "up_data", "down_data"), stacks, strict=True):
        check_size(first_expert(name, stack), beside=x)
    check_stacks(*stacks)
    if x.shape[1] != stacks[0].in_features:
        raise ValueError(
            f"x must have the weight's {stacks[0].in_features} features in its last axis, "
            f"got {list(x.shape)}"
        )
    check_tensor("indices", indices, beside=x)
    check_integer("indices", indices)
    check_rank("indices", indices, 2, "[T, top_k]")
    check_shape("indices", indices, [x.shape[0], indices.shape[1]], "[T, top_k]")
    check_float("weights", weights, beside=x)
    check_shape("weights", weights, indices.shape, "[T, top_k]")
    check_activation(activation)
    check_activations(activations)


def check_activation(name: str) -> None:
    check_choice("activation", name, "silu", "situ", "gelu_none", "gelu_tanh", "gelu_quick")


def check_stacks(*stacks: PackedMatrix) -> None:
    gate, up, down = ([s.data.shape[0], s.out_features, s.in_features] for s in stacks)
    if up != gate or down[::2] != gate[:2]:
        raise ValueError(
            "gate_data and up_data must hold one shape [E, H, K] and down_data [E, N, H], "
            f"got {gate}, {up} and {down}"
        )


@register_fake("cpuops::packed_experts")
def _fake(
    x: Tensor,
    gate_data: Tensor,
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
    _beta: float = 4.0,
    _linear_beta: float | None = 25.0,
    activations: str = "int8",
) -> Tensor:
    stacks = (
        PackedMatrix(gate_data, gate_format, hidden_features),
        PackedMatrix(up_data, up_format, hidden_features),
        PackedMatrix(down_data, down_format, out_features),
    )
    _check(x, stacks, indices, weights, activation, activations)
    return x.new_empty(x.shape[0], out_features)


@register_fake("cpuops::packed_experts_backward")
def _fake_backward(_grad: Tensor, x: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    return fake_gradients(x, arguments[9])
