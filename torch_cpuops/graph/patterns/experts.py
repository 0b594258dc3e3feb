"""Packed experts, and the routing that chooses them from a token's scores."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..builder import Builder
from ..islands import Island, Noise, agree, dominators
from ..places import last_axis_rows
from ..probes import NotEquivalent
from ..steps import Experts, Route
from ..tape import Value
from .products import like_rows, token_rows

_DRAWS = 12


def match_experts(builder: Builder, value: Value) -> Tensor | None:
    node: Any = value.node
    if node.name != "packed_experts":
        return None
    given = node.named()
    x, indices, weights = given.pop("x"), given.pop("indices"), given.pop("weights")
    for scores in reversed(dominators(indices, weights)):
        if (route := _identify(scores, indices, weights)) is not None:
            break
    else:
        raise NotEquivalent("no step chooses experts as its router does")
    if not torch.equal(*(last_axis_rows(builder.places(each)).flatten() for each in (scores, x))):
        raise NotEquivalent("it routes a token by another's scores")
    vectors = {name: builder.constant(getattr(route, name)) for name in ("bias", "expert_scales")}
    route_step = builder.add(replace(route, scores=token_rows(builder, scores), **vectors))
    arguments = {k: builder.constant(v) if isinstance(v, Value) else v for k, v in given.items()}
    step = Experts(token_rows(builder, x), route_step, tuple(arguments.items()))
    return builder.result(step, like_rows(builder, x, value))


def _identify(scores: Value, indices: Value, weights: Value) -> Route | None:
    island, count = Island([indices, weights], [scores]), scores.shape[-1]
    if any(each.source or each.shape != (count,) for each in island.shore):
        return None
    noise, routes = Noise(), list(_candidates(island, count, indices.shape[-1]))
    for draw in range(_DRAWS):
        probes = {each: noise(each.shape) for each in (scores, *island.shore)}
        probes[scores] *= 1 + draw % 3
        if (found := island.run(probes)) is None or found[0].shape != found[1].shape:
            return None
        rows = probes[scores].view(-1, count)
        dense = torch.zeros_like(rows).scatter(1, *(each.view(len(rows), -1) for each in found))
        routes = [route for route in routes if agree(dense, _weights(route, rows, probes))]
    return next(iter(routes), None)


def _candidates(island: Island, count: int, top_k: int) -> Iterator[Route]:
    roles = dict.fromkeys(itertools.permutations([*island.shore, None, None][:2]))
    numbers = island.numbers(int)
    groupings = [(1, 1)] + [
        (groups, kept)
        for groups, kept in itertools.product(numbers, repeat=2)
        if 0 < kept < groups <= count // 2
        and count % groups == 0
        and count // groups * kept >= top_k
    ]
    scales = dict.fromkeys([1.0, *island.numbers(float), *map(float, numbers)])
    for curve, renormalizes, scale, vectors, grouping in itertools.product(
        ("softmax", "sigmoid"), (True, False), scales, roles, groupings
    ):
        if 1e-9 < scale < torch.inf:
            yield Route(None, top_k, curve, renormalizes, scale, *vectors, *grouping)  # type: ignore[arg-type]


def _weights(route: Any, scores: Tensor, probes: dict[Value, Tensor]) -> Tensor:
    """Of all the experts: zero for those that are not chosen."""
    shares = scores.softmax(1) if route.curve == "softmax" else scores.sigmoid()
    ranks = shares if route.bias is None else shares + probes[route.bias]
    if route.groups > 1:
        grouped = ranks.view(len(ranks), route.groups, -1)
        best = grouped.topk(2).values.sum(2).topk(route.kept_groups).indices
        is_kept = torch.zeros(grouped.shape[:2], dtype=torch.bool).scatter(1, best, True)
        ranks = grouped.masked_fill(~is_kept[..., None], -torch.inf).flatten(1)
    chosen = torch.zeros_like(shares).scatter(1, ranks.topk(route.top_k).indices, 1.0) * shares
    chosen = route.scale * (chosen / chosen.sum(1, keepdim=True) if route.renormalizes else chosen)
    return chosen if route.expert_scales is None else chosen * probes[route.expert_scales]
