"""From steps to the jobs that run them: what is fused, what is dropped, and in what order.

Threads wait at the end of each job, and once for each run of row-wise steps between two jobs.
"""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .steps import (
    Activate,
    Add,
    Attend,
    DeltaNet,
    Embed,
    Experts,
    Join,
    Matrix,
    Project,
    Span,
    Step,
    Store,
)

_STRIP = 64  # a packed product may begin at a multiple of so many outputs


@dataclass(frozen=True)
class Outputs:
    """Those of a `Project`, from `first` on."""

    matrix: Matrix
    bias: Tensor | None
    first: int


@dataclass(frozen=True)
class GatedMlp(Step):
    """`down(curve(gate(x)) * up(x))`, whose hidden values never leave the cache."""

    x: Span
    hidden: int
    gate: Outputs
    up: Outputs | None
    down: Matrix
    down_bias: Tensor | None
    curve: str
    beta: float
    linear_beta: float | None


@dataclass(frozen=True)
class AddProduct(Step):
    """`base + x @ matrix.T`, with a dense matrix."""

    base: Span
    x: Span
    matrix: Matrix


# Steps that share their own work among the threads. The others share a pass over the rows.
_JOBS = (Embed, Project, GatedMlp, AddProduct, Attend, DeltaNet, Experts)

Steps = dict[int, Step]  # by buffer


def schedule(steps: Sequence[Step], result: Span) -> list[Steps]:
    """The live steps in the order to run them. Those of one entry share a job."""
    live = _live(dict(enumerate(steps)), result)
    readers = Counter([result.buffer, *(b for step in live.values() for b in {*_buffers(step)})])
    private = {buffer for buffer, count in readers.items() if count == 1}
    for index in live:
        for fuse in (_fuse_mlp, _fuse_adapter):
            live.update(fuse(live, index, private))
    live = _live(live, result)

    entries: dict[Hashable, Steps] = {}
    for level, index in sorted((level, index) for index, level in _levels(live).items()):
        entries.setdefault((level, job_of(live[index]) or index), {})[index] = live[index]
    return [*entries.values()]


def job_of(step: Step) -> Hashable | None:
    """What steps have in common that may share a job, or None for a kind that never does."""
    if isinstance(step, Project):
        return step.x
    return AddProduct if isinstance(step, AddProduct) else None


def _buffers(step: Step) -> Iterator[int]:
    """Those that a step reads."""
    for value in vars(step).values():
        spans = value if isinstance(value, tuple) else (value,)
        yield from (span.buffer for span in spans if isinstance(span, Span))
    if isinstance(step, Experts):
        yield step.route


def _live(steps: Steps, result: Span) -> Steps:
    if result.buffer not in steps:
        raise ValueError(f"the result must be in the buffer of a step, got {result.buffer}")
    needed = {result.buffer}
    for index, step in reversed(steps.items()):
        if index in needed or isinstance(step, Store | DeltaNet):
            buffers = [*_buffers(step)]
            if not all(0 <= buffer < index for buffer in buffers):
                raise ValueError(f"step {index} must read earlier buffers, got {buffers}")
            needed.update([index, *buffers])
    return {index: step for index, step in steps.items() if index in needed}


def _fuse_mlp(steps: Steps, index: int, private: set[int]) -> Steps:
    down = steps[index]
    if not isinstance(down, Project) or not down.matrix.format or down.x.buffer not in private:
        return {}
    act = steps[down.x.buffer]
    if not isinstance(act, Activate):
        return {}
    hidden, halves = act.x.width, []
    for span in filter(None, (act.x, act.up)):
        half = steps[span.buffer]
        if not isinstance(half, Project) or span.buffer not in private or span.first % _STRIP:
            return {}
        if not half.matrix.format or half.matrix.activations != down.matrix.activations:
            return {}
        halves.append((half.x, span.width, Outputs(half.matrix, half.bias, span.first)))
    (x, _, gate), (up_x, up_width, up) = halves[0], halves[-1]
    is_whole = (down.x.first, down.x.width, up_width) == (0, hidden, hidden)
    if not is_whole or x != up_x or not _rotate_alike(gate.matrix, up.matrix):
        return {}
    curve = act.curve, act.beta, act.linear_beta
    return {
        index: GatedMlp(x, hidden, gate, up if act.up else None, down.matrix, down.bias, *curve)
    }


def _rotate_alike(first: Matrix, second: Matrix) -> bool:
    if first.signs is None or second.signs is None:
        return first.signs is second.signs
    return first.block_size == second.block_size and torch.equal(first.signs, second.signs)


def _fuse_adapter(steps: Steps, index: int, private: set[int]) -> Steps:
    """Adds a widening product where it is computed. Its factor moves to its few inputs."""
    add = steps[index]
    if (
        not isinstance(add, Add)
        or not isinstance(add.other, Span)
        or add.x.buffer == add.other.buffer
    ):
        return {}
    for base, span in ((add.x, add.other), (add.other, add.x)):
        term, factors = steps[span.buffer], None
        is_whole = span.first == 0 and span.width == base.width and span.buffer in private
        if is_whole and isinstance(term, Join) and len(term.parts) == 1:
            span, factors = term.parts[0], term.factors
            term = steps[span.buffer]
        if not is_whole or not isinstance(term, Project) or span.buffer not in private:
            continue
        matrix, x = term.matrix, term.x
        is_widening = x.width < matrix.outputs and span == Span(span.buffer, 0, matrix.outputs)
        if not is_widening or span.width != base.width or matrix.format or term.bias is not None:
            continue
        if factors is None:
            return {index: AddProduct(base, x, matrix)}
        scaled = Span(span.buffer, 0, x.width)
        return {scaled.buffer: Join((x,), factors), index: AddProduct(base, scaled, matrix)}
    return {}


def _levels(steps: Steps) -> dict[int, int]:
    """When each step can run: row-wise steps at even levels, and jobs at odd ones."""
    levels: dict[int, int] = {}
    latest_write = 0  # Caches are written in the order of their steps.
    stores: dict[int, int] = {}  # by layer
    for index, step in steps.items():
        ready = max((levels[buffer] for buffer in _buffers(step)), default=0)
        if isinstance(step, Store | DeltaNet):
            ready = max(ready, latest_write)
        elif isinstance(step, Attend):
            ready = max(ready, stores.get(step.layer, 0))
        levels[index] = ready + ready % 2 + isinstance(step, _JOBS)
        if isinstance(step, Store | DeltaNet):
            latest_write = levels[index]
        if isinstance(step, Store):
            stores[step.layer] = latest_write
    return levels
