"""Makes one native program of each run of known steps around packed products."""

import math
from collections import Counter
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from ..._core.library import ops
from .. import steps
from ..builder import Builder
from ..constants import Constant
from ..description import describe
from ..patterns import REDUCTIONS, ROW_PATTERNS
from ..probes import NotEquivalent, failure_means
from ..tape import Source, Value
from . import nodes
from .axes import ACROSS_TOKENS, MOVES, MOVES_ALONG, Axes, columns_of, count_rows, has_groups
from .editing import Edit
from .excerpt import Excerpt, Miniature, may_be_root
from .nodes import arguments_of, example_of, name_of, operands_of, same, shape_of
from .rectangle import Rectangle
from .report import Log

_WIDEST_ADAPTER = 128  # BLAS is quicker with a larger dense matrix
_MOST_PARTS = 256  # of a `Join`


def make_programs(graph: Graph, skip_padding: bool, log: Log) -> None:
    masks = [arguments_of(node).get("mask") for node in nodes.named(graph, nodes.ATTENTIONS)]
    skip_padding = skip_padding and any(masks)
    if not skip_padding and not nodes.named(graph, nodes.PACKED_PRODUCTS):
        return
    foreign: dict[Node, str] = {}
    for root in reversed([*graph.nodes]):
        while may_be_root(root, nodes.RESHAPES | nodes.CASTS) and root not in foreign:
            run = _Run(root, foreign, skip_padding)
            log.miss(run.excerpt.refusals)
            if not run.pays():
                break
            try:
                with failure_means("it could not be matched"):
                    builder = _Builder(run)
                    foreign.update(builder.failures)
                    if not builder.failures:
                        log.match(builder.replace_root(), builder.summary())
            except NotEquivalent as reason:
                foreign[root] = str(reason)
    log.miss(foreign)


class _Run:
    def __init__(self, root: Node, foreign: dict[Node, str], skip_padding: bool) -> None:
        self.foreign, self.skip_padding = foreign, skip_padding
        self.rectangle = Rectangle(math.prod(shape_of(root)[:-1]))
        self.excerpt = Excerpt(root, self._admit)
        self.products = [node for node in self.excerpt.inside if name_of(node) in nodes.PRODUCTS]

    def pays(self) -> bool:
        inside = self.excerpt.inside
        if self.skip_padding and self.rectangle.mask is not None and self.products:
            return True
        if not any(name_of(node) in nodes.PACKED_PRODUCTS for node in self.products):
            return False
        if len(self.products) > 1:
            return True
        # A lone product does better to share its input's preparation with others.
        readers = nodes.input_of(self.products[0]).users
        is_alone = sum(name_of(user) in nodes.PACKED_PRODUCTS for user in readers) == 1
        return is_alone and sum(name_of(node) not in MOVES for node in inside) > 1

    def _admit(self, node: Node, axes: Axes, operands: dict[Node, Axes]) -> None:
        name = name_of(node)
        if node in self.foreign:
            raise NotEquivalent(self.foreign[node])
        widths = (size for own in (axes, *operands.values()) for size in columns_of(own))
        if any(type(size) is not int for size in widths):
            raise NotEquivalent("it has a width that may change")
        if name not in MOVES - MOVES_ALONG and not same(count_rows(axes), self.rectangle.rows):
            raise NotEquivalent("it is computed once for many tokens")
        if name in MOVES_ALONG | REDUCTIONS and any(map(has_groups, operands.values())):
            # Pooling would make all of a sequence's tokens one row.
            product = nodes.nearest_product(node)
            rows = product and math.prod(shape_of(product)[:-1])
            if product and not same(rows, 1) and nodes.quotient(self.rectangle.rows, rows) is None:
                raise NotEquivalent(ACROSS_TOKENS)
        if name in nodes.PRODUCTS:
            self._admit_product(node)
        if name in nodes.ATTENTIONS:
            self.rectangle.admit(node, axes, self.skip_padding)

    def _admit_product(self, node: Node) -> None:
        weights = [x for x in operands_of(node) if x is not nodes.input_of(node)]
        if not weights or not all(_stored(x) and _has_one_shape(x) for x in weights):
            raise NotEquivalent("it has a weight that is computed")
        if name_of(node) in nodes.PACKED_PRODUCTS:
            return
        *bias, matrix = map(shape_of, weights)
        if node.kwargs or bias not in ([], [matrix[1:]]) or not all(map(nodes.is_plain, weights)):
            raise NotEquivalent(nodes.NO_KERNEL)
        if min(matrix) > _WIDEST_ADAPTER and not self.skip_padding:
            raise NotEquivalent("its weight is not packed")


def _has_one_shape(x: Node) -> bool:
    return all(type(size) is int for size in shape_of(x))


def _stored(x: Node) -> Node | None:
    """A view of the graph's input with these values, whose address lasts from call to call."""
    if name_of(x) in nodes.CASTS and example_of(x).dtype is torch.float32:
        return _stored(operands_of(x)[0]) if nodes.is_plain(operands_of(x)[0]) else None
    base = x
    while name_of(base) in nodes.PERMUTATIONS | {"detach"}:
        base = operands_of(base)[0]
    return x if base.op in ("placeholder", "get_attr") else None


class _Builder(Builder):
    """Goes on after a value that no pattern takes, so that one try finds all of those."""

    def __init__(self, run: _Run) -> None:
        self._run, self._weights = run, dict[Node, int]()
        self._tape = Miniature(run.excerpt, lambda x: bool(_stored(x)) and x not in run.foreign)
        super().__init__(self._tape.region, (1, 1), (self._match_attention, *ROW_PATTERNS))
        self.failures: dict[Node, str] = {}
        for node in self.region.nodes:  # in order, which keeps the recursion shallow
            if name_of(self._tape.node_of(node.outputs[0])) in nodes.PRODUCTS:
                self.places(node.outputs[0])
        self._result = self.span(self.places(self._tape.result))

    def replace_root(self) -> Node:
        root, rectangle = self._run.excerpt.root, self._run.rectangle
        edit, origins = Edit(root), [self._tape.origins[value] for value in self.inputs]
        inputs = rectangle.inputs(edit, origins)
        arguments = describe(self.steps, self._result), [*self._weights], inputs
        sizes = rectangle.sizes()
        options = example_of(root).dtype, self._run.skip_padding
        program = edit(ops.program.default, *arguments, rectangle.keys(edit), *sizes, *options)
        edit.finish(rectangle.oriented(edit, program))
        return program

    def summary(self) -> str:
        kinds = Counter(type(step).__name__ for step in self.steps if type(step) is not steps.Input)
        return ", ".join(f"{count} {kind}" for kind, count in kinds.most_common())

    def constant(self, value: Value | None, form: str = "") -> Any:
        if super().constant(value) is None or value is None:
            return None
        if value.node is not None:
            if value.node.name != "clone":
                raise NotEquivalent("it has a weight that is computed")
            if example_of(self._tape.node_of(value)).dtype is torch.float32:
                return self.constant(value.node.inputs[0], form)
        weight = _stored(self._tape.node_of(value))
        if weight is None:
            raise NotEquivalent("it has a weight that is computed")
        form = "transposed" if value in self._tape.transposed else form
        return Constant(self._weights.setdefault(weight, len(self._weights)), form)

    def add(self, step: steps.Step) -> int:
        if isinstance(step, steps.Join) and len(step.parts) > _MOST_PARTS:
            raise NotEquivalent("it shuffles a token's values")
        return super().add(step)

    def _argument(self, value: Value) -> Tensor:
        return self.input(value, value.shape)

    def _match(self, value: Value) -> Tensor:
        node: Any = value.node
        try:
            with failure_means("it could not be matched"):
                return super()._match(value)
        except NotEquivalent as reason:
            self.failures[self._tape.node_of(value)] = str(reason)
        for x in node.inputs:
            if x.source is not Source.CONSTANT:
                self.places(x)
        return self.input(value, value.shape)

    def _match_attention(self, _: Builder, value: Value) -> Tensor | None:
        node: Any = value.node
        if f"cpuops.{node.name}" not in nodes.ATTENTIONS:
            return None
        given = node.named()
        q, k, v = (given[name] for name in "qkv")
        scale = q.shape[3] ** -0.5 if given["scale"] is None else given["scale"]
        spans: Any = [self.span(self.places(x)) for x in (q, k, v)]
        kind = node.name == "decode_attention", self._run.rectangle.mask is not None
        step = steps.SelfAttend(*spans, q.shape[1], k.shape[1], scale, *kind)  # type: ignore[call-arg]
        return self.result(step, torch.zeros(value.shape, dtype=torch.int64))
