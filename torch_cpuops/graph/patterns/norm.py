"""RMSNorm and LayerNorm over the last axis, with or without a weight and a bias."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from ..builder import Builder
from ..islands import Island, Noise, agree, dominators, only_moves
from ..places import last_axis_rows
from ..steps import Norm
from ..tape import Source, Value

REDUCTIONS = frozenset({"mean", "sum", "var", "var_mean", "std", "linalg_vector_norm"})
NORM_CALLS = REDUCTIONS | {"layer_norm", "native_layer_norm", "rms_norm"}
# From so small that epsilon dominates to beyond any clamp.
SCALES = (1.0, 1e-7, 1e-3, 1e6)


class Form(NamedTuple):
    eps: float
    subtracts_mean: bool
    weight: Value | None
    zero_centered: bool
    bias: Value | None

    def apply(self, x: Tensor, probes: dict[Value, Tensor]) -> Tensor:
        x = x - x.mean(-1, keepdim=True) if self.subtracts_mean else x
        x = x * (x.square().mean(-1, keepdim=True) + self.eps).rsqrt()
        x = x if self.weight is None else x * (probes[self.weight] + self.zero_centered)
        return x if self.bias is None else x + probes[self.bias]


def match_norm(builder: Builder, value: Value) -> Tensor | None:
    for x, form in find_norms(value):
        places = builder.places(x)
        rows = last_axis_rows(places)
        for each in filter(None, (form.weight, form.bias)):
            # A weight for each head must meet the heads in their order.
            own_axes = rows.shape[rows.dim() + 1 - len(each.shape) :]
            if math.prod(own_axes) > 1 and not _is_one_row(rows, math.prod(own_axes), builder.rows):
                return None
        weight, bias = (builder.constant(each, "flat") for each in (form.weight, form.bias))
        settings = form.eps, form.subtracts_mean, weight, form.zero_centered, bias
        return builder.result(Norm(builder.span(places), x.shape[-1], *settings), places)
    return None


def find_norms(value: Value) -> Iterator[tuple[Value, Form]]:
    """Each value of which it is a norm, the farthest first."""
    for x in [] if value.node is None or only_moves(value.node) else reversed(dominators(value)):
        if x.shape == value.shape and (form := _identify(x, value)) is not None:
            yield x, form


def _is_one_row(rows: Tensor, heads: int, count: int) -> bool:
    return rows.numel() == count * heads and bool((rows.reshape(count, heads).diff() == 0).all())


def _identify(x: Value, result: Value) -> Form | None:
    island = Island([result], [x])
    if not any(node.name in NORM_CALLS for node in island.nodes):
        return None
    if any(each.source or each.shape[-1:] != x.shape[-1:] for each in island.shore):
        return None
    noise = Noise()
    probes, row = {each: noise(each.shape) for each in island.shore}, noise(x.shape) + 1
    forms = list(_forms(island))
    for scale in SCALES:
        found = island.run(probes | {x: scale * row})
        forms = [f for f in forms if found and agree(found[0], f.apply(scale * row, probes))]
    return next(iter(forms), None)


def _forms(island: Island) -> Iterator[Form]:
    constants = [each for each in island.shore if each.source is Source.CONSTANT]
    roles = itertools.permutations([*constants, None, None][:2]) if len(constants) < 3 else ()
    for (weight, bias), eps in itertools.product(dict.fromkeys(roles), epsilons(island)):
        for subtracts_mean, zero_centered in itertools.product((False, True), repeat=2):
            if weight is not None or not zero_centered:
                yield Form(eps, subtracts_mean, weight, zero_centered, bias)


def epsilons(island: Island) -> list[float]:
    return [eps for eps in island.numbers(float) if 0 <= eps < 1]
