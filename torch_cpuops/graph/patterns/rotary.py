"""Rotary embeddings: on a head or a part of it, in halves or pairs, with any order of angles."""

import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..builder import Builder
from ..islands import Island, Noise, agree, dominators, keeps_values
from ..places import last_axis_rows, leading_rows, rows_of
from ..steps import Rotate
from ..tape import Source, Value


class Form(NamedTuple):
    first: int
    cos_columns: Tensor  # for each rotated column, its table's from 1, with the sign
    sin_columns: Tensor
    is_interleaved: bool


def match_rotary(builder: Builder, value: Value) -> Tensor | None:
    node: Any = value.node
    for x in [] if keeps_values(node) else dominators(value):
        island = Island([value], [x])
        tables = [each for each in island.shore if each.source is Source.POSITIONS]
        if x.shape != value.shape or len(tables) != 2 or tables != island.shore:
            continue
        for cos, sin in itertools.permutations(tables):
            if (form := _identify(builder, island, x, cos, sin)) is not None:
                angles = _arranged(builder, cos, form.cos_columns)
                turns = _arranged(builder, sin, form.sin_columns)
                places = builder.places(x)
                settings = x.shape[-1], form.first, angles, turns, form.is_interleaved
                return builder.result(Rotate(builder.span(places), *settings), places)
    return None


def _arranged(builder: Builder, table: Value, columns: Tensor) -> Any:
    places = builder.places(table).reshape(builder.rows, -1)
    return builder.span(places[:, columns.abs() - 1], columns.sign())


def _identify(builder: Builder, island: Island, x: Value, cos: Value, sin: Value) -> Form | None:
    """With ones for `x`, numbered tables show which of their columns each result takes."""
    if not all(_has_a_row_for_each_token(builder, table) for table in (cos, sin)):
        return None
    zeros = {v: torch.full(v.shape, v is x, dtype=torch.float32) for v in (x, cos, sin)}
    numbered = [{}, *({table: _numbered(table, builder.rows)} for table in (cos, sin))]
    results: Any = [island.run(zeros | each) for each in numbered]
    if None in results:
        return None
    passed, *taken = (result[0].reshape(-1, x.shape[-1])[0] for result in results)
    rotated = (passed == 0).nonzero().flatten()
    if not len(rotated) or len(rotated) % 2:
        return None
    first, count = int(rotated[0]), len(rotated)
    columns = [each[first : first + count].long() for each in taken]
    widths = [zeros[table].numel() // builder.rows for table in (cos, sin)]
    if not all(((c != 0) & (c.abs() <= w)).all() for c, w in zip(columns, widths, strict=True)):
        return None

    noise, rows = Noise(), last_axis_rows(builder.places(x))
    probes = {each: noise(each.shape) for each in zeros}
    angles = [
        probes[table].view(builder.rows, -1)[rows][..., own.abs() - 1] * own.sign()
        for table, own in zip((cos, sin), columns, strict=True)
    ]
    for is_interleaved in (False, True):
        partners = (
            torch.arange(count) ^ 1 if is_interleaved else torch.arange(count).roll(count // 2)
        )

        def holds(heads: Tensor, partners: Tensor = partners) -> bool:
            expected, part = heads.clone(), heads[..., first : first + count]
            expected[..., first : first + count] = (
                part * angles[0] + part[..., partners] * angles[1]
            )
            found = island.run(probes | {x: heads})
            return found is not None and agree(found[0], expected)

        if holds(probes[x]) and holds(1e6 * probes[x]):
            return Form(first, columns[0], columns[1], is_interleaved)
    return None


def _has_a_row_for_each_token(builder: Builder, table: Value) -> bool:
    rows = rows_of(builder.places(table))
    return torch.equal(rows, leading_rows(table.shape, *builder.shape))


def _numbered(table: Value, rows: int) -> Tensor:
    width = torch.Size(table.shape).numel() // rows
    return torch.arange(1, width + 1, dtype=torch.float32).repeat(rows).view(table.shape)
