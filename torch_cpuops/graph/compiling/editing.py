"""Puts new calls in place of a node."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_aggregate, map_arg

from .nodes import Size, call_of, example_of, plain, same, same_sizes, shape_of, usual

aten = torch.ops.aten

_ORIGINS = ("nn_module_stack", "stack_trace", "source_fn_stack", "torch_fn")


class Edit:
    """Its calls go just before the node, each with an example of its result."""

    def __init__(self, node: Node) -> None:
        self._node, self._graph, self._mode = node, node.graph, example_of(node).fake_mode

    def __call__(self, op: Any, *args: Any, **kwargs: Any) -> Node:
        with self._mode, torch.no_grad():
            example = op(*map_arg(args, example_of), **kwargs)
        with self._graph.inserting_before(self._node):
            node = self._graph.call_function(op, map_aggregate(args, self._materialized), kwargs)
        node.meta = {name: self._node.meta[name] for name in _ORIGINS if name in self._node.meta}
        node.meta["val"] = example
        return node

    def item(self, results: Node, index: int) -> Node:
        return self(operator.getitem, results, index)

    def reshaped(self, x: Node, shape: Sequence[Size]) -> Node:
        return x if same_sizes(shape_of(x), shape) else self(aten.reshape.default, x, [*shape])

    def permuted(self, x: Node, order: Sequence[int]) -> Node:
        return x if [*order] == sorted(order) else self(aten.permute.default, x, [*order])

    def finish(self, new: Node) -> None:
        """Replaces the node, and erases what only it needed. Its users see the same strides."""
        new = self.reshaped(new, shape_of(self._node))
        ours, theirs = example_of(new), example_of(self._node)
        assert ours.dtype is theirs.dtype
        strides = zip(ours.shape, ours.stride(), theirs.stride(), strict=True)
        if not all(same(size, 1) or same(a, b) for size, a, b in strides):
            order = sorted(range(ours.dim()), key=lambda axis: -usual(theirs.stride(axis)))
            new = self.permuted(new, order)
            new = self(aten.clone.default, new, memory_format=torch.contiguous_format)
            new = self.permuted(new, [*map(order.index, range(len(order)))])
        self._node.replace_all_uses_with(new)
        waiting = {self._node}
        own = {self._node, call_of(self._node)}  # Attention counts as random, even without dropout.
        while waiting:
            waiting.remove(node := max(waiting))
            if not node.users and (node in own or not node.is_impure()):
                waiting.update(node.all_input_nodes)
                self._graph.erase_node(node)

    def _materialized(self, x: Any) -> Any:
        if not isinstance(x, torch.SymInt):
            return x
        return plain(x) if type(plain(x)) is int else self._graph.materialize_symint(x)
