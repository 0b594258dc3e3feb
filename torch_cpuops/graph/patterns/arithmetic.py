"""Sums and products of two values, or of a value and a weight."""

from typing import Any

import torch
from torch import Tensor

from ..builder import Builder
from ..islands import Island, only_moves
from ..places import for_each_row, rows_of
from ..probes import NotEquivalent, close, magnitudes
from ..steps import Add, Join, Multiply, Span
from ..tape import Source, Value


def match_arithmetic(builder: Builder, value: Value) -> Tensor | None:
    node: Any = value.node
    if len(node.inputs) != 2 or only_moves(node):
        return None
    x, other = sorted(node.inputs, key=lambda each: (each.shape != value.shape, -each.source))
    if x.shape != value.shape or x.source is Source.CONSTANT:
        return None
    probe = magnitudes()
    a, b = probe.repeat(len(probe)), probe.repeat_interleave(len(probe))
    b = a if other is x else b
    found = Island([value], [x, other]).run({x: a, other: b})
    for step, sign, expected in ((Multiply, 1, a * b), (Add, 1, a + b), (Add, -1, a - b)):
        if found is None or not close(found[0], expected, 0):
            continue
        places = builder.places(x)
        second = _operand(builder, other, places)
        if sign < 0:
            if not isinstance(second, Span):
                return None
            second = Span(builder.add(Join((second,), (-1.0,))), 0, second.width)
        return builder.result(step(builder.span(places), second), places)
    return None


def _operand(builder: Builder, other: Value, beside: Tensor) -> Any:
    rows = rows_of(beside)
    if other.source is Source.CONSTANT:
        elements = torch.arange(torch.Size(other.shape).numel())
        read = for_each_row(elements.view(other.shape).expand_as(rows), rows, builder.rows)
        if len(elements) > 1 and not torch.equal(read, elements):
            raise NotEquivalent("it repeats a weight along a token's values")
        return builder.constant(other, "flat")
    places = builder.places(other)
    if not torch.equal(rows_of(places).expand_as(rows), rows):
        raise NotEquivalent("it computes across tokens, outside attention")
    return builder.span(places if places.numel() == builder.rows else places.expand_as(rows))
