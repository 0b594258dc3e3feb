"""Rotary embeddings: on a head or a part of it, in halves or pairs, with any order of angles."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..builder import Builder
from ..islands import Island, Noise, agree, dominators, keeps_values
from ..places import last_axis_rows, leading_rows, rows_of
from ..steps import Rotate, Span
from ..tape import Source, Value


class Form(NamedTuple):
    first: int
    # For each rotated column: one of the tables' columns side by side, from 1 and with a sign.
    cos_columns: Tensor
    sin_columns: Tensor
    is_interleaved: bool


def match_rotary(builder: Builder, value: Value) -> Tensor | None:
    node: Any = value.node
    for x in [] if keeps_values(node) else dominators(value):
        island = Island([value], [x])
        if x.shape != value.shape or {table.source for table in island.shore} != {Source.POSITIONS}:
            continue
        if (form := _identify(builder, island, x)) is not None:
            cos, sin = (_arranged(builder, island, c) for c in (form.cos_columns, form.sin_columns))
            places = builder.places(x)
            settings = x.shape[-1], form.first, cos, sin, form.is_interleaved
            return builder.result(Rotate(builder.span(places), *settings), places)
    return None


def _arranged(builder: Builder, island: Island, columns: Tensor) -> Span:
    places = torch.cat([builder.places(each).reshape(builder.rows, -1) for each in island.shore], 1)
    return builder.span(places[:, columns.abs() - 1], columns.sign())


def _identify(builder: Builder, island: Island, x: Value) -> Form | None:
    """Tables of zeros show which columns turn, and numbered ones which angles each takes."""
    tables, size = island.shore, x.shape[-1]
    widths = [math.prod(table.shape) // builder.rows for table in tables]

    def run(head: Tensor, row: Tensor) -> Tensor:
        rows = row.expand(builder.rows, -1).split(widths, 1)
        probes = {table: own.reshape(table.shape) for table, own in zip(tables, rows, strict=True)}
        found = island.run(probes | {x: head.expand(x.shape)})
        return torch.full(x.shape, math.nan) if found is None else found[0]

    if not all(widths) or not all(_has_a_row_for_each_token(builder, each) for each in tables):
        return None
    numbers = torch.arange(1, sum(widths) + 1, dtype=torch.float32)
    rotated = (run(numbers.new_ones(size), 0 * numbers).flatten()[:size] == 0).nonzero().flatten()
    if not len(rotated) or len(rotated) % 2:
        return None
    first, count = int(rotated[0]), len(rotated)
    part, columns = slice(first, first + count), torch.arange(count)
    for is_interleaved, partners in ((False, columns.roll(count // 2)), (True, columns ^ 1)):
        leads = columns < partners
        heads = numbers.new_zeros(2, size)
        heads[0, part], heads[1, part] = leads, ~leads
        of_leads, of_others = (run(head, numbers).flatten()[part].long() for head in heads)
        taken = torch.stack([of_leads.where(leads, of_others), of_others.where(leads, of_leads)])
        if not bool(((taken != 0) & (-len(numbers) <= taken) & (taken <= len(numbers))).all()):
            continue
        noise = Noise()
        angles, probe = noise([builder.rows, len(numbers)]), noise(x.shape)
        own = angles[last_axis_rows(builder.places(x))]
        cos, sin = (own[..., each.abs() - 1] * each.sign() for each in taken)
        expected = probe.clone()
        expected[..., part] = probe[..., part] * cos + probe[..., part][..., partners] * sin
        if all(agree(run(scale * probe, angles), scale * expected) for scale in (1, 1e6)):
            return Form(first, taken[0], taken[1], is_interleaved)
    return None


def _has_a_row_for_each_token(builder: Builder, table: Value) -> bool:
    rows = rows_of(builder.places(table))
    return torch.equal(rows, leading_rows(table.shape, *builder.shape))
