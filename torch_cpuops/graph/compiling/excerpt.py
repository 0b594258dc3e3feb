"""The nodes that only one result needs, as a recording of one token for the patterns to probe."""

import math
from collections.abc import Callable, Hashable
from functools import cache
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from .. import tape
from ..probes import HUGE, NotEquivalent, failure_means
from ..tape import Region, Source, Value
from . import nodes
from .axes import MOVES, Axes, columns_of, count_rows, key_of_axes, operand_axes, result_axes
from .nodes import example_of, name_of, operands_of, shape_of
from .possible import Possible

_ANY_WIDTH = 61  # stands in for a symbolic one


def may_be_root(node: Node, moves: frozenset[str] = nodes.CASTS) -> bool:
    """Whether it is a float tensor in use that computes, or is one of these `moves`."""
    is_used = node.users and nodes.is_plain(node) and shape_of(node)
    return bool(is_used) and name_of(node) not in MOVES - moves


class Excerpt:
    """`admit` raises NotEquivalent for a node that must stay outside, as an input."""

    def __init__(self, root: Node, admit: Callable[[Node, Axes, dict[Node, Axes]], None]) -> None:
        self.root = root
        self.inside: dict[Node, tuple[Axes, dict[Node, Axes]]] = {}  # with its operands' axes
        self.refusals: dict[Node, str] = {}
        self._shared: set[Node] = set()  # moves that others need too, and that cost nothing
        wanted: dict[Node, dict[Hashable, Axes]] = {root: {None: result_axes(root)}}
        while wanted:
            axes, *others = wanted.pop(node := max(wanted)).values()
            try:
                with failure_means("it could not be read"):
                    operands = self._operands(node, axes)
                    if others:
                        raise NotEquivalent("it is read along several axes")
                    admit(node, axes, operands)
                self._require_unshared(node)
            except NotEquivalent as reason:
                self.refusals[node] = str(reason)
                continue
            self.inside[node] = axes, operands
            for x, own in operands.items():
                wanted.setdefault(x, {})[key_of_axes(own)] = own

    def _operands(self, node: Node, axes: Axes) -> dict[Node, Axes]:
        found = operand_axes(node, axes)
        nodes.require_plain([node, *found])
        scalars = {x: _number(x) for x in found}
        numbers: list[Any] = [x for x in node.args if type(x) in (int, float)]
        numbers += scalars.values()
        if nodes.is_pointwise(node) and any(x and HUGE <= abs(x) < math.inf for x in numbers):
            raise NotEquivalent("it has a number that is too large to probe")
        is_ragged = name_of(node) == "cat" and any(len(shape_of(x)) != len(axes) for x in found)
        if is_ragged or _number(node) is not None:
            raise NotEquivalent(nodes.NO_KERNEL)
        return {x: own for x, own in found.items() if name_of(node) in MOVES or scalars[x] is None}

    def _require_unshared(self, node: Node) -> None:
        users = [] if node is self.root else nodes.users_of(node)
        if any(user not in self.inside or user in self._shared for user in users):
            if name_of(node) not in MOVES:
                raise NotEquivalent("its value is also used elsewhere")
            self._shared.add(node)


class Miniature:
    """An excerpt's tape. What comes from outside counts as the positions, or as weights."""

    def __init__(self, excerpt: Excerpt, is_weight: Callable[[Node], bool]) -> None:
        self.region = Region("", 0)
        self.origins: dict[Value, tuple[Node, Axes]] = {}
        self.transposed: set[Value] = set()  # weights, which their nodes hold as `[K, N]`
        self._values: dict[tuple[Node, Hashable], Value] = {}
        self._is_weight = is_weight if len(shape_of(excerpt.root)) > 1 else lambda _: False
        for node, (axes, operands) in reversed(excerpt.inside.items()):
            self.result = self._record(node, axes, operands)

    def node_of(self, value: Value) -> Node:
        return self.origins[value][0]

    def _record(self, node: Node, axes: Axes, operands: dict[Node, Axes]) -> Value:
        def argument(x: Node) -> Any:
            if x in operands:
                return self._operand(x, operands[x])
            return self._weight(x) if name_of(node) in nodes.PRODUCTS else _number(x)

        name, call = name_of(node), nodes.call_of(node)
        function: Any
        args: Any
        kwargs: Any
        if name in nodes.RESHAPES or name == "expand":
            function = Tensor.expand if name == "expand" else Tensor.reshape
            args, kwargs = (argument(operands_of(node)[0]), _one_row(axes)), {}
        elif name in nodes.COPIES:
            function, args, kwargs = Tensor.clone, (argument(operands_of(node)[0]),), {}
        elif name in nodes.DENSE_PRODUCTS:
            *bias, x, weight = map(argument, call.args)
            weight.shape = weight.shape[::-1]
            self.transposed.add(weight)
            function, args, kwargs = F.linear, (x, weight, *bias), {}
        elif "." in name:  # with its defaults, among which a pattern may find an epsilon
            function, args, kwargs = call.target, (), map_arg(nodes.arguments_of(node), argument)
        else:
            function = _function(call.target, name, nodes.index_of(node))
            args, kwargs = tape.mapped(map_arg((call.args, call.kwargs), argument), lambda x: x)
        inputs = [x for _, x in tape.leaves((args, kwargs)) if isinstance(x, Value)]
        source = Source.TOKENS if name in nodes.PRODUCTS else max(x.source for x in inputs)
        recorded = tape.Node(function, args, dict(kwargs), inputs)
        value = self._values[node, key_of_axes(axes)] = self._add(node, axes, source, recorded)
        recorded.outputs.append(value)
        self.region.nodes.append(recorded)
        return value

    def _operand(self, x: Node, axes: Axes) -> Value:
        if (key := (x, key_of_axes(axes))) not in self._values:
            is_vector = len(axes) == 1 and axes[0] and nodes.same(count_rows(axes), 1)
            source = Source.CONSTANT if is_vector and self._is_weight(x) else Source.POSITIONS
            self._values[key] = self._add(x, axes, source, None)
        return self._values[key]

    def _weight(self, x: Node) -> Value:
        value = self._add(x, [], Source.CONSTANT, None)
        value.shape = tuple(shape_of(x))
        return value

    def _add(self, x: Node, axes: Axes, source: Source, node: tape.Node | None) -> Value:
        values = self.region.values
        values.append(
            Value(0, len(values), source, Tensor, _one_row(axes), example_of(x).dtype, node)
        )
        self.origins[values[-1]] = x, axes
        return values[-1]


def _one_row(axes: Axes) -> tuple[int, ...]:
    return tuple(size if type(size) is int else _ANY_WIDTH for size in columns_of(axes))


def _number(x: Node) -> float | None:
    """The value of a scalar that the graph itself makes."""
    values = None if shape_of(x) or not nodes.is_plain(x) else Possible().values(x)
    return float(values[0]) if values and len(values) == 1 else None


@cache
def _function(op: Any, name: str, index: int | None) -> Callable[..., Tensor]:
    """The patterns know torch's functions by their bare names."""

    def function(*args: Any, **kwargs: Any) -> Tensor:
        return op(*args, **kwargs) if index is None else op(*args, **kwargs)[index]

    function.__name__ = name
    return function
