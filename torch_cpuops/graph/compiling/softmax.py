"""Proves that what lies between attention's two products is a scaled and masked softmax."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from ..islands import Noise
from ..probes import NotEquivalent
from . import nodes
from .nodes import arguments_of, name_of, operands_of, same, shape_of
from .possible import Possible

_ALONG_KEYS = frozenset({"amax", "max", "sum", "any", "all", "_softmax", "_safe_softmax"})
_KEYS = 61


class Softmax(NamedTuple):
    scale: float
    shown: Tensor | None  # the mask's value for a key that is seen, if it has two
    # A query with no key to see gives zeros (None), or attends to all as if it were times this.
    unseen: float | None


def identify(weights: Callable[[Tensor, Tensor], Tensor], cases: list[Tensor]) -> Softmax:
    """For a function of the scores and of a mask that holds these values."""
    noise = Noise()
    scores, pattern = noise([4, _KEYS]).double(), noise([4, _KEYS]) > -0.5
    for shown, hidden in zip(cases, cases[::-1], strict=True):
        pair = weights(scores.new_tensor([[0, 1]]), shown.expand(1, 2))[0].log()
        if not 0 < (scale := float(pair[1] - pair[0])) < math.inf:
            continue
        # Large scores show a cap. A mask may be finite, but must hide a key from low scores too.
        every, is_seen = torch.ones_like(pattern), pattern | (len(cases) == 1)
        trials = (scores, every), (1e6 * scores, every), (scores, is_seen), (300 * scores, is_seen)
        if all(
            torch.allclose(
                weights(scaled / scale, torch.where(seen, shown, hidden)),
                scaled.masked_fill(~seen, -math.inf).softmax(-1),
                rtol=0,
                atol=1e-7,
            )
            for scaled, seen in (*trials, (scores - 500, is_seen))
        ):
            if len(cases) == 1:
                return Softmax(scale, None, None)
            unseen = weights((scores / scale).float(), hidden.expand_as(scores))
            return Softmax(scale, shown, _factor(unseen, scores.float()))
    raise NotEquivalent("its weights are not a softmax over the keys that its mask shows")


def _factor(weights: Tensor, scores: Tensor) -> float | None:
    """A huge number in the mask swallows the scores, and a smaller one only rounds them."""
    if weights.isnan().all() or not weights.any():
        return math.nan if weights.isnan().all() else None
    for factor in (0, 1):
        if torch.allclose(weights, (factor * scores).softmax(-1), rtol=0.1, atol=0):
            return factor
    raise NotEquivalent("it has weights of its own for a query that sees no key")


class Chain:
    """The nodes from the scores to the weights, which treat each query alike and alone."""

    def __init__(self, scores: Node, steps: list[Node], possible: Possible) -> None:
        self.scores, self._steps = scores, steps
        self.mask: Node | None = None
        self.masked_shape: list[nodes.Size] = []
        self._scalars: dict[Node, Tensor] = {}
        own = {scores, *steps}
        reads = [(step, x) for step in steps for x in operands_of(step) if x not in own]
        for step, x in reads:
            if len(values := possible.values(x) or []) == 1:
                self._scalars[x] = values[0]
            elif self.mask is None or (
                self.mask is x and nodes.same_sizes(shape_of(step), self.masked_shape)
            ):
                self.mask, self.masked_shape = x, shape_of(step)
            else:
                raise NotEquivalent("it has several masks or biases")

    @classmethod
    def before(cls, product: Node, possible: Possible) -> "Chain | None":
        """None if this `bmm` does not look like attention's second."""

        @cache
        def sources(node: Node) -> frozenset[Node]:
            if name_of(node) == "bmm":
                return frozenset([node])
            if not _may_lie_between(node):
                return frozenset()
            if found := frozenset().union(*map(sources, operands_of(node))):
                steps.append(node)
            return found

        steps: list[Node] = []
        scores, *others = sources(operands_of(product)[0]) or [None]
        if scores is None or others or not any(name_of(step) in _ALONG_KEYS for step in steps):
            return None
        inside = {product, *steps}
        if product.args[1] in inside or not all(
            inside.issuperset(nodes.users_of(node)) for node in (scores, *steps)
        ):
            raise NotEquivalent("its weights or scores are also used elsewhere")
        computed = [step for step in steps if not nodes.keeps_order(step)]
        read = [x for step in (*computed, product) for x in operands_of(step) if x in inside]
        has_rows = all(_has_rows_of(scores, x) for x in (*computed, *read))
        if not has_rows or not all(map(_is_along_keys, computed)):
            raise NotEquivalent("its softmax is along another axis than the keys'")
        return cls(scores, steps, possible)

    def run(self, scores: Tensor, mask: Tensor) -> Tensor:
        """On a matrix of scores, in its dtype."""
        known: dict[Any, Tensor] = {self.scores: scores, self.mask: mask}
        known.update(self._scalars)
        for node in self._steps:
            x, name = known[operands_of(node)[0]], name_of(node)
            if nodes.keeps_order(node) or (name in nodes.CASTS and nodes.is_plain(node)):
                known[node] = x.to(scores.dtype) if name in nodes.CASTS else x
            elif nodes.is_pointwise(node):
                args, kwargs = map_arg((node.args, node.kwargs), known.__getitem__)
                known[node] = node.target(*args, **kwargs)  # type: ignore[operator]
            else:
                given = {k: v for k, v in arguments_of(node).items() if k not in ("self", "dtype")}
                given["dim"] = -1 if type(given["dim"]) is int else [-1]
                found: Any = nodes.call_of(node).target(x, **given)
                known[node] = found if isinstance(found, Tensor) else found[node.args[1]]
        return known[self._steps[-1]]


def _may_lie_between(node: Node) -> bool:
    is_computed = nodes.is_pointwise(node) or name_of(node) in _ALONG_KEYS
    return nodes.keeps_order(node) or (is_computed and not nodes.has_symbolic_arguments(node))


def _has_rows_of(scores: Node, node: Node) -> bool:
    (count, queries, keys), shape = shape_of(scores), shape_of(node)
    if len(shape) < 2 or not nodes.same_sizes([math.prod(shape[:-2]), shape[-2]], [count, queries]):
        return False
    return same(shape[-1], keys) or same(shape[-1], 1)


def _is_along_keys(node: Node) -> bool:
    if name_of(node) not in _ALONG_KEYS:
        return True
    named, rank = arguments_of(node).get("dim"), len(shape_of(operands_of(node)[0]))
    return named in (-1, rank - 1, [-1], [rank - 1]) and len(shape_of(node)) == rank
