"""Finds, from its values, the options under which `packed_experts` computes a function."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...activations import gelu_and_mul, silu_and_mul, situ_glu
from ...graph import identify_gated
from ...packed import Curve

Gated = Callable[[Tensor, Tensor], Tensor]

_SMALL, _HUGE = 2.0**-6, 1e9  # within any clamp, and beyond it


def identify_curve(stock: Gated) -> tuple[dict[str, Any], bool] | None:
    """The options, and whether the gate is the second argument."""
    if (found := identify_gated(stock, _candidates)) is None:
        return None
    function, options = found.function.func, found.function.keywords
    if function is gelu_and_mul:
        options = {"activation": f"gelu_{options['approximate']}"}
    elif function in (silu_and_mul, situ_glu):
        options = {"activation": "situ" if function is situ_glu else "silu", **options}
    return options, found.swapped


def _curve(gate: Tensor, up: Tensor, **options: Any) -> Tensor:
    return Curve(**options)(gate, up)


def _candidates(stock: Gated) -> Iterator[partial[Tensor]]:
    for name in ("relu", "relu2", "sigmoid"):
        yield partial(_curve, activation=name)
    yield partial(_curve, activation="tanh", beta=1.0)
    clamps = _clamps(stock)
    try:
        Curve("silu", **clamps).check()
    except ValueError:
        return
    yield partial(_curve, activation="silu", **clamps)


def _clamps(stock: Gated) -> dict[str, Any]:
    """What they are if `stock` is `g * sigmoid(alpha * g) * (u + up_offset)`."""
    points = [[_SMALL, _SMALL, _SMALL, _HUGE, _HUGE], [0, _SMALL, _HUGE, 0, _SMALL]]
    at_zero, at_small, at_huge, *saturated = stock(*torch.tensor(points, dtype=torch.float64))
    low, high = (at_small - at_zero) / _SMALL, (saturated[1] - saturated[0]) / _SMALL
    alpha, up_offset = (low / _SMALL).logit() / _SMALL, at_zero / low
    # The curve rises, so a clamp after it equals one before it, where it reaches that height.
    gate_limit = high
    for _ in range(30):
        gate_limit = high / (alpha * gate_limit).sigmoid()
    limits = {"gate_limit": gate_limit, "up_limit": at_huge / low - up_offset}
    return {
        "alpha": _rounded(alpha),
        **{name: None if limit > _HUGE / 10 else _rounded(limit) for name, limit in limits.items()},
        "up_offset": _rounded(up_offset),
    }


def _rounded(value: Tensor) -> float:
    return float(f"{value.item():.8g}")
