"""Where each element of a recorded tensor lies in a program's buffers.

A place is one integer for a buffer, a column and a row. Views, slices and joins are simply run on
tensors of places, so no spelling of them needs a pattern.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from .probes import NotEquivalent
from .steps import Span

_ROW_BITS, _COLUMN_BITS = 8, 32


def leading_rows(shape: Sequence[int], batch: int, tokens: int) -> Tensor:
    """The rows of a tensor that starts with `[batch, tokens]`, or with both as one axis."""
    if batch * tokens == 1:
        return torch.zeros(tuple(shape), dtype=torch.int64)
    for leading in ((batch, tokens), (batch * tokens,)):
        if tuple(shape[: len(leading)]) == leading:
            trailing = [1] * (len(shape) - len(leading))
            return torch.arange(batch * tokens).view(*leading, *trailing).expand(*shape)
    raise NotEquivalent("it has a tensor that does not start with the batch and the tokens")


def rows_of(places: Tensor) -> Tensor:
    return places & ((1 << _ROW_BITS) - 1)


def in_buffer(buffer: int, rows: Tensor, count: int) -> Tensor:
    """Places in a new buffer, whose `count` rows each take their elements in order."""
    order = _order(rows, count)
    columns = (buffer << _COLUMN_BITS) + torch.arange(rows.numel() // count)
    ordered = ((columns << _ROW_BITS) + torch.arange(count)[:, None]).flatten()
    if order is not None:
        ordered = torch.empty_like(ordered).index_copy_(0, order, ordered)
    return ordered.view(rows.shape)


def in_span(span: Span, rows: Tensor, count: int) -> Tensor:
    return in_buffer(span.buffer, rows, count) + (span.first << _ROW_BITS)


def for_each_row(x: Tensor, rows: Tensor, count: int) -> Tensor:
    """The elements of `x` that one row has, which must be those of every other."""
    order = _order(rows, count)
    by_row = (x.flatten() if order is None else x.flatten()[order]).view(count, -1)
    if not bool((by_row == by_row[0]).all()):
        raise NotEquivalent("it treats a token by its place in the call")
    return by_row[0]


def spans_of(places: Tensor, count: int, signs: Tensor | None = None) -> list[tuple[Span, float]]:
    """The runs of adjacent columns that each row reads, with the sign that each run has."""
    rows = rows_of(places)
    columns = for_each_row(places >> _ROW_BITS, rows, count)
    signs = torch.ones_like(columns) if signs is None else signs
    ends = ((columns.diff() != 1) | (signs.diff() != 0)).nonzero().flatten() + 1
    firsts = [0, *ends.tolist()]
    runs = zip(firsts, [*firsts[1:], len(columns)], columns[firsts].tolist(), strict=True)
    spans = [
        Span(at >> _COLUMN_BITS, at % (1 << _COLUMN_BITS), end - first) for first, end, at in runs
    ]
    return list(zip(spans, map(float, signs[firsts].tolist()), strict=True))


def last_axis_rows(places: Tensor) -> Tensor:
    """The row of each run along the last axis, which must lie in one."""
    rows = rows_of(places)
    if not bool((rows == rows[..., :1]).all()):
        raise NotEquivalent("it computes across tokens, outside attention")
    return rows[..., 0]


def _order(rows: Tensor, count: int) -> Tensor | None:
    """What sorts the elements by row, or None if they are sorted."""
    flat = rows.flatten()
    if not len(flat) or len(flat) % count:
        raise NotEquivalent("it takes some of the tokens apart")
    wanted = torch.arange(count)[:, None]
    if bool((flat.view(count, -1) == wanted).all()):
        return None
    ordered, order = flat.sort(stable=True)
    if not bool((ordered.view(count, -1) == wanted).all()):
        raise NotEquivalent("it takes some of the tokens apart")
    return order
