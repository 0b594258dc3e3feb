"""The steps of an LSTM or a GRU as a loop of PyTorch calls, and the op's fakes."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._core.checks import check_float, check_rank, check_shape
from .._core.composite import fake_gradients, register_fake, widen, without_autocast
from . import functions
from .composite import check_activations
from .matrix import PackedMatrix, check_size

Product = Callable[[Tensor], Tensor]
Results = tuple[Tensor, Tensor, Tensor]


def recurrence(
    x: Tensor,
    hidden: Tensor,
    cell: Tensor | None,
    data: Tensor,
    format: str,
    bias: Tensor | None = None,
    projection_data: Tensor | None = None,
    projection_format: str = "",
    batch_sizes: Sequence[int] | None = None,
    reverse: bool = False,
    activations: str = "int8",
) -> Results:
    """Each step's products go through `packed_linear`."""
    _check_steps(x, hidden, cell, projection_data is not None, batch_sizes)

    def product(matrix: PackedMatrix, bias: Tensor | None, inputs: Tensor) -> Tensor:
        return functions.linear(inputs, matrix, bias, activations, None, 0)

    gates, narrowing = partial(product, PackedMatrix(data, format, x.size(-1)), bias), None
    if projection_data is not None:
        matrix = PackedMatrix(projection_data, projection_format, hidden.size(1))
        narrowing = partial(product, matrix, None)
    return run_steps(x, hidden, cell, gates, narrowing, batch_sizes, reverse)


def run_steps(
    x: Tensor,
    hidden: Tensor,
    cell: Tensor | None,
    gates: Product,
    narrowing: Product | None,
    batch_sizes: Sequence[int] | None,
    reverse: bool,
) -> Results:
    """`recurrence` with any functions for its products."""
    if cell is None:
        cell, update = hidden[:, :0], _gru
    else:
        update = partial(_lstm, narrowing=narrowing)
    if x.size(0) == 0:
        out = x.new_empty(*x.shape[:-1], hidden.size(1))
        return out, hidden.contiguous().clone(), cell.contiguous().clone()

    steps = x.unbind() if batch_sizes is None else x.split(list(batch_sizes))
    h, c, outs = widen(hidden), widen(cell), []
    with without_autocast(x):
        for step in steps[::-1] if reverse else steps:
            if batch_sizes is None:
                h, c = update(widen(step), gates(h), h, c)
                outs.append(h)
            else:  # the sequences that have no such step keep their states
                rows = step.size(0)
                out, new = update(widen(step), gates(h[:rows]), h[:rows], c[:rows])
                h, c = torch.cat([out, h[rows:]]), torch.cat([new, c[rows:]])
                outs.append(out)
        out = (torch.stack if batch_sizes is None else torch.cat)(outs[::-1] if reverse else outs)
    return out.to(x.dtype), h.to(hidden.dtype).contiguous(), c.to(cell.dtype).contiguous()


def _lstm(
    x: Tensor, sums: Tensor, _: Tensor, cell: Tensor, narrowing: Product | None
) -> tuple[Tensor, Tensor]:
    admit, keep, fresh, emit = (x + sums).chunk(4, -1)
    cell = keep.sigmoid() * cell + admit.sigmoid() * fresh.tanh()
    hidden = emit.sigmoid() * cell.tanh()
    return hidden if narrowing is None else narrowing(hidden), cell


def _gru(x: Tensor, sums: Tensor, hidden: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
    gated = 2 * hidden.size(1)
    recall, keep = (x[:, :gated] + sums[:, :gated]).sigmoid().chunk(2, -1)
    fresh = (x[:, gated:] + recall * sums[:, gated:]).tanh()
    return fresh + keep * (hidden - fresh), cell


def _check_steps(
    x: Tensor,
    hidden: Tensor,
    cell: Tensor | None,
    is_narrowed: bool,
    batch_sizes: Sequence[int] | None,
) -> None:
    check_float("x", x)
    check_float("hidden", hidden, beside=x)
    check_rank("hidden", hidden, 2, "[B, P]")
    batch, cells = hidden.shape
    if cell is not None:
        check_float("cell", cell, beside=x)
        check_rank("cell", cell, 2, "[B, H]")
        cells = cell.size(1) if is_narrowed else cells
        check_shape("cell", cell, [batch, cells], "[B, H]")
    elif is_narrowed:
        raise ValueError("projection_data is for an LSTM, but cell is None")
    gates = cells * (3 if cell is None else 4)
    if batch_sizes is None:
        check_rank("x", x, 3, "[T, B, gates]")
        check_shape("x", x, [x.size(0), batch, gates], "[T, B, gates]")
        return
    bounded = [batch, *batch_sizes, 0]
    if any(bounded[i] < bounded[i + 1] for i in range(len(bounded) - 1)):
        raise ValueError(
            f"batch_sizes must fall from at most the {batch} rows of hidden to at least 0, "
            f"got {list(batch_sizes)}"
        )
    check_shape("x", x, [sum(batch_sizes), gates], "[sum of batch_sizes, gates]")


@register_fake("cpuops::packed_recurrence")
def _fake(
    x: Tensor,
    hidden: Tensor,
    cell: Tensor | None,
    data: Tensor,
    format: str,
    _bias: Tensor | None = None,
    projection_data: Tensor | None = None,
    _projection_format: str = "",
    batch_sizes: Sequence[int] | None = None,
    _reverse: bool = False,
    activations: str = "int8",
) -> Results:
    _check_steps(x, hidden, cell, projection_data is not None, batch_sizes)
    check_size(PackedMatrix(data, format, x.size(-1)), beside=x)
    check_activations(activations)
    last_cell = hidden.new_empty(hidden.size(0), 0) if cell is None else cell.new_empty(cell.shape)
    return x.new_empty(*x.shape[:-1], hidden.size(1)), hidden.new_empty(hidden.shape), last_cell


@register_fake("cpuops::packed_recurrence_backward")
def _fake_backward(*arguments: Any) -> tuple[Tensor, ...]:
    x, hidden, cell, _, _, bias = arguments[3:9]
    return fake_gradients(x, hidden, cell, bias)
