"""What a graph proves about a tensor in every call: the values it may hold, and where they vary."""

import itertools
from collections.abc import Hashable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from . import nodes
from .nodes import arguments_of, example_of, name_of, operands_of, same, shape_of

_FILLS = {
    **dict.fromkeys(["zeros", "zeros_like", "new_zeros"], 0),
    **dict.fromkeys(["ones", "ones_like", "new_ones"], 1),
    **dict.fromkeys(["full", "full_like", "new_full"], "fill_value"),
    "scalar_tensor": "s",
}
_VIEWS = nodes.RESHAPES | nodes.PERMUTATIONS | {"expand", "slice", "select"}


class Possible:
    """It remembers its answers, so keep it only while their nodes do not change."""

    def __init__(self) -> None:
        self.values = cache(self._values)
        self.varying_axes = cache(self._varying_axes)
        self.identity = cache(self._identity)
        self._identities: dict[Hashable, int] = {}

    def _values(self, node: Node) -> list[Tensor] | None:
        """One or two scalars, or None if there may be more."""
        name, dtype = name_of(node), example_of(node).dtype
        if name in _FILLS:
            fill = arguments_of(node).get(str(_FILLS[name]), _FILLS[name])
            return None if isinstance(fill, Node) else [torch.tensor(fill, dtype=dtype)]
        if name in _VIEWS:
            return self.values(operands_of(node)[0])
        if name == "ge" and node.args[1] == 0 and _is_natural(node.args[0]):
            return [torch.tensor(True)]
        found = self._computed(node) if nodes.is_pointwise(node) else None
        return found or ([torch.tensor(True), torch.tensor(False)] if dtype is torch.bool else None)

    def _computed(self, node: Any) -> list[Tensor] | None:
        operands = operands_of(node)
        choices: list[Any] = [self.values(x) for x in operands]
        if not all(choices) or nodes.has_symbolic_arguments(node):
            return None
        found = {}
        for scalars in itertools.product(*choices):
            known = dict(zip(operands, scalars, strict=True))
            args, kwargs = map_arg((node.args, node.kwargs), known.__getitem__)
            result = node.target(*args, **kwargs).to(example_of(node).dtype)
            found[result.item()] = result
        return [*found.values()] if len(found) <= 2 else None

    def _varying_axes(self, node: Node) -> set[int]:
        """Counted from the end, so that they hold after broadcasting too."""
        name, operands, every = name_of(node), operands_of(node), _long_axes(node)
        if len(self.values(node) or ()) == 1:
            return set()
        if name == "index" and len(operands) - 1 == len(shape_of(operands[0])):
            operands = operands[1:]
        elif name in nodes.RESHAPES:
            theirs = _long_axes(operands[0])
            if not nodes.same_sizes(every.values(), theirs.values()):
                return set(every)
            varying = self.varying_axes(operands[0])
            return {own for own, axis in zip(every, theirs, strict=True) if axis in varying}
        elif name in nodes.PERMUTATIONS:
            order, varying = nodes.permutation_of(node), self.varying_axes(operands[0])
            return {axis for axis in every if order[axis] - len(order) in varying}
        elif name not in ("expand", "slice") and not nodes.is_pointwise(node):
            return set(every)
        return set(every).intersection(itertools.chain(*map(self.varying_axes, operands)))

    def _identity(self, node: Node) -> int:
        """Equal for nodes that compute the same from the same."""
        name, key = name_of(node), node
        if name in _FILLS or name in _VIEWS or nodes.is_pointwise(node):
            arguments = map_arg((node.args, node.kwargs), lambda x: f"%{self.identity(x)}")
            key = node.target, repr(arguments)  # type: ignore[assignment]
        return self._identities.setdefault(key, len(self._identities))


def _long_axes(node: Node) -> dict[int, nodes.Size]:
    shape = shape_of(node)
    return {axis - len(shape): size for axis, size in enumerate(shape) if not same(size, 1)}


def _is_natural(x: Any) -> bool:
    """transformers' masks ask whether the queries' positions are at least 0."""
    if not isinstance(x, Node):
        return x >= 0
    if (name := name_of(x)) in ("iota", "arange"):
        return all(_is_natural(arguments_of(x).get(each, 0)) for each in ("start", "step"))
    if name == "add":
        return all(map(_is_natural, arguments_of(x).values()))
    return name in _VIEWS and _is_natural(x.args[0])
