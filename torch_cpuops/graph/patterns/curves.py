"""Functions of each element alone, a scale among them, and such a function times another value."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..builder import Builder
from ..islands import Island, Noise, cuts, dominators, keeps_values, only_moves
from ..places import rows_of
from ..probes import HUGE, close, magnitudes
from ..steps import Activate, Join
from ..tape import Value

# In the methods of tensors, since a library may have replaced the functions that models call.
_FORMULAS: dict[str, Callable[[Tensor, float], Tensor]] = {
    "silu": lambda x, _: x * x.sigmoid(),
    "gelu_none": lambda x, _: x * (x * -(0.5**0.5)).erfc() / 2,
    "gelu_tanh": lambda x, _: x * ((8 / math.pi) ** 0.5 * (x + 0.044715 * x**3)).sigmoid(),
    "gelu_quick": lambda x, _: x * (1.702 * x).sigmoid(),
    "relu": lambda x, _: x.relu(),
    "relu2": lambda x, _: x.relu().square(),
    "sigmoid": lambda x, _: x.sigmoid(),
    "tanh": lambda x, beta: beta * (x / beta).tanh(),
    "situ": lambda x, beta: beta * (x / beta).tanh() * x.sigmoid(),
}


class Curve(NamedTuple):
    name: str
    beta: float


class Gated(NamedTuple):
    gate: Value
    up: Value
    curve: Curve
    linear_beta: float | None


def match_curve(builder: Builder, value: Value) -> Tensor | None:
    for x, curve in find_curves(value):
        places = builder.places(x)
        span = builder.span(places)
        if isinstance(curve, Curve):
            return builder.result(Activate(span, None, *curve), places)
        return builder.result(Join((span,), (curve,)), places)
    return None


def match_gated(builder: Builder, value: Value) -> Tensor | None:
    for gate, up, curve, linear_beta in find_gated(value):
        places = builder.places(gate), builder.places(up)
        if torch.equal(*map(rows_of, places)):
            x, times = map(builder.span, places)
            return builder.result(Activate(x, times, *curve, linear_beta), places[0])
    return None


def find_curves(value: Value) -> Iterator[tuple[Value, Curve | float]]:
    """Each value of which it is a curve or a multiple, the farthest first."""
    probe = magnitudes()
    for x in reversed(pointwise_sources(value)):
        found = Island([value], [x]).run({x: probe})
        if found is None or not found[0].is_floating_point():
            continue
        factor = float(found[0][probe == 1])
        if close(found[0], factor * probe, 0):
            yield x, factor
        elif (curve := identify(found[0])) is not None:
            yield x, curve


def find_gated(value: Value) -> Iterator[Gated]:
    """The farthest first."""
    for cut in [] if value.node is None or only_moves(value.node) else cuts(value, 2):
        if len(cut) == 2 and all(x.source and x.shape == value.shape for x in cut):
            island = Island([value], cut)
            for gate, up in (cut, reversed(cut)):
                if (found := _gated(island, gate, up)) is not None:
                    yield found


def _gated(island: Island, gate: Value, up: Value) -> Gated | None:
    probe = magnitudes()
    pairs = {gate: probe.repeat(len(probe)), up: probe.repeat_interleave(len(probe))}
    if (found := island.run(pairs)) is None or found[0].shape != pairs[up].shape:
        return None
    by_up = found[0].view(len(probe), -1)
    if by_up[probe == 0].any():
        return None
    # SiTU may cap `up` too, which is linear for a tiny one.
    tiny = island.run({gate: probe, up: torch.full_like(probe, 2.0**-20)})
    curve = None if tiny is None else identify(tiny[0] * 2.0**20)
    if curve is None or curve.name == "sigmoid":  # which gates attention, in another kernel
        return None
    cap = float(by_up[probe == HUGE, probe == HUGE]) / curve.beta
    linear_beta = cap if curve.name == "situ" and 0 < cap < HUGE / 10 else None
    ups = probe if linear_beta is None else _FORMULAS["tanh"](probe, linear_beta)
    expected = ups[:, None] * _FORMULAS[curve.name](probe, curve.beta)
    if not close(by_up, expected, ups[:, None].abs() * _slack(probe)):
        return None
    odd = probe.new_tensor([1, math.nan])
    nans = island.run({gate: odd, up: odd.flip(0)})
    return Gated(gate, up, curve, linear_beta) if nans and nans[0].isnan().all() else None


def identify(results: Tensor) -> Curve | None:
    """From its values at `magnitudes`. A cap shows at the largest."""
    probe = magnitudes()
    limit = float(results[probe == HUGE])
    for name, formula in _FORMULAS.items():
        is_capped = name in ("tanh", "situ")
        curve = Curve(name, limit if is_capped else 1.0)
        if 0 < curve.beta < HUGE / 10 and close(results, formula(probe, curve.beta), _slack(probe)):
            return curve
    return None


def pointwise_sources(value: Value) -> list[Value]:
    """Its dominators from which no element changes its place, and no weight comes in."""
    node: Any = value.node
    found = []
    for x in [] if node is None or only_moves(node) else dominators(value):
        island = Island([value], [x])
        moves = any(only_moves(each) and not keeps_values(each) for each in island.nodes)
        if moves or island.shore or x.shape != value.shape or not _is_pointwise(island, x):
            break
        found.append(x)
    return found


def _is_pointwise(island: Island, x: Value) -> bool:
    """Whether an element's result is the same beside other elements, and in another shape.

    No step turns a NaN into a number.
    """
    whole = Noise()([*x.shape[:-1], min(x.shape[-1], 64) + 1])
    part = torch.cat([whole.flatten()[1::2].flip(0), whole.new_tensor([1e3, -1e3])])
    found = [island.run({x: probe}) or [torch.empty(0)] for probe in (whole, part)]
    if [each[0].shape for each in found] != [whole.shape, part.shape]:
        return False
    keeps_nan = (island.run({x: whole.new_tensor([math.nan])}) or [whole])[0].isnan().all()
    expected = found[0][0].flatten()[1::2].flip(0)
    return bool(keeps_nan) and torch.allclose(found[1][0][:-2], expected, 1e-5, 1e-7, True)


def _slack(probe: Tensor) -> Tensor:
    """GELU's spellings cancel differently below zero."""
    return 1e-6 * probe.abs().clamp(max=10)
