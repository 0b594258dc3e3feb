"""A run's rows as a program takes them: a batch of sequences of tokens, with one mask."""

import math
from collections.abc import Sequence

import torch
from torch.fx import Node

from ..probes import NotEquivalent
from . import nodes
from .axes import Axes, Factor, batch_and_tokens, columns_of, key_of_axes, merged, row_factors
from .editing import Edit
from .nodes import Size, arguments_of, quotient, same, shape_of

aten = torch.ops.aten


class Rectangle:
    def __init__(self, rows: Size) -> None:
        self.rows = rows
        self.mask: Node | None = None
        self._inner: Size | None = None  # the rows are `[rows / inner, inner]`
        self._has_batch_inside = False
        self._attention: object = None

    def admit(self, attention: Node, axes: Axes, skip_padding: bool) -> None:
        """The first attention says what a sequence is, and the others must agree."""
        given = arguments_of(attention)
        batch, tokens = map(merged, batch_and_tokens(attention, axes))
        mask = given.get("mask")
        if len(batch) > 1 or len(tokens) > 1:
            raise NotEquivalent("it attends within windows")
        if given.get("starts") or given.get("gate"):
            raise NotEquivalent("no step computes it")
        if mask is not None and not nodes.same_sizes(shape_of(mask)[1:3], [1, 1]):
            raise NotEquivalent("its mask is no padding")
        if mask is not None and skip_padding and _source(given["q"]) is not _source(given["k"]):
            raise NotEquivalent("it attends to other tokens than its own")
        if self._attention not in (None, own := (key_of_axes([batch, tokens]), mask)):
            raise NotEquivalent("a later attention has another mask")
        self._attention, self.mask = own, mask
        self._has_batch_inside = bool(tokens) and not same(tokens[0].stride, 1)
        self._inner = math.prod(size for size, _ in (batch if self._has_batch_inside else tokens))

    def sizes(self) -> list[Size]:
        sizes = [quotient(self.rows, self._inner), self._inner]
        return sizes[::-1] if self._has_batch_inside else sizes

    def keys(self, edit: Edit) -> Node | None:
        return self.mask and edit.reshaped(self.mask, shape_of(self.mask)[::3])

    def oriented(self, edit: Edit, x: Node) -> Node:
        return edit.permuted(x, [1, 0, 2]) if self._has_batch_inside else x

    def inputs(self, edit: Edit, origins: Sequence[tuple[Node, Axes]]) -> list[Node]:
        """Each as `[batch or 1, tokens or 1, width]`."""
        if self._inner is None:  # Any cut will do, so take one along which an input repeats.
            parts = (merged(row_factors(axes)) for _, axes in origins)
            cuts = (f.size if same(f.stride, 1) else f.stride for part in parts for f in part)
            self._inner = next((cut for cut in cuts if not same(cut, self.rows)), self.rows)
        return [self.oriented(edit, self._arranged(edit, *origin)) for origin in origins]

    def _arranged(self, edit: Edit, x: Node, axes: Axes) -> Node:
        outer, width = quotient(self.rows, self._inner), math.prod(columns_of(axes))
        factors, rows = [factor for axis in axes for factor in axis], row_factors(axes)
        places = {id(factor): place for place, factor in enumerate(factors)}
        order = [places[id(f)] for f in (*rows, *(f for f in factors if f.stride is None))]
        if order != sorted(order):
            x = edit.permuted(edit.reshaped(x, [size for size, _ in factors]), order)
        for sizes in ([outer, self._inner], [outer, 1], [1, self._inner], [1, 1]):
            own = [Factor(sizes[0], self._inner), Factor(sizes[1], 1)]
            if key_of_axes([rows]) == key_of_axes([[f for f in own if not same(f.size, 1)]]):
                return edit.reshaped(x, [*sizes, width])
        present, full, above = [], [], self.rows
        for size, stride in rows:
            present += [1, size]
            full += [quotient(above, size * stride), size]
            above = stride
        x = edit(aten.expand.default, edit.reshaped(x, [*present, 1, width]), [*full, above, width])
        return edit.reshaped(x, [outer, self._inner, width])


def _source(x: Node) -> Node:
    """What it was projected from."""
    product = nodes.nearest_product(x)
    return x if product is None else nodes.aliases_of(nodes.input_of(product))[-1]
