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
    SelfAttend,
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
    """`base + factor * x @ matrix.T`, with a dense matrix."""

    base: Span
    x: Span
    matrix: Matrix
    factor: float


# Steps that share their own work among the threads. The others share a pass over the rows.
_JOBS = (Embed, Project, GatedMlp, AddProduct, Attend, SelfAttend, DeltaNet, Experts)

Steps = dict[int, Step]  # by buffer


def schedule(steps: Sequence[Step], result: Span) -> list[Steps]:
    """The live steps in the order to run them. Those of one entry share a job."""
    live = _live(dict(enumerate(steps)), result)
    readers = Counter([result.buffer, *(b for step in live.values() for b in {*_buffers(step)})])
    fusable = {index: step for index, step in live.items() if readers[index] == 1}
    fused = {i: _mlp(step, fusable) or _adapter(step, fusable) or step for i, step in live.items()}
    live = _live(fused, result)

    entries: dict[Hashable, Steps] = {}
    for (level, _), index in sorted((turn, index) for index, turn in _turns(live).items()):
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


def _mlp(down: Step, fusable: Steps) -> Step | None:
    """`fusable` are the steps that only one other reads."""
    if not isinstance(down, Project) or not down.matrix.format:
        return None
    act = fusable.get(down.x.buffer)
    if not isinstance(act, Activate) or (down.x.first, down.x.width) != (0, act.x.width):
        return None
    inputs, halves = set(), []
    for span in filter(None, (act.x, act.up)):
        half = fusable.get(span.buffer)
        if not isinstance(half, Project) or span.first % _STRIP or span.width != act.x.width:
            return None
        if not half.matrix.format or half.matrix.activations != down.matrix.activations:
            return None
        inputs.add(half.x)
        halves.append(Outputs(half.matrix, half.bias, span.first))
    if len(inputs) > 1 or not _rotate_alike(halves[0].matrix, halves[-1].matrix):
        return None
    gate, up = halves[0], halves[1] if act.up else None
    curve = act.curve, act.beta, act.linear_beta
    return GatedMlp(inputs.pop(), act.x.width, gate, up, down.matrix, down.bias, *curve)


def _rotate_alike(first: Matrix, second: Matrix) -> bool:
    if first.signs is None or second.signs is None:
        return first.signs is second.signs
    return first.block_size == second.block_size and torch.equal(first.signs, second.signs)


def _adapter(add: Step, fusable: Steps) -> Step | None:
    """A dense product that widens its input is quicker to add where it is computed."""
    if not isinstance(add, Add) or not isinstance(add.other, Span):
        return None
    for base, span in ((add.x, add.other), (add.other, add.x)):
        term, factor = fusable.get(span.buffer), 1.0
        if span != Span(span.buffer, 0, base.width):
            continue
        if isinstance(term, Join) and len(term.parts) == len(term.factors) == 1:
            (span,), (factor,) = term.parts, term.factors
            term = fusable.get(span.buffer)
        if not isinstance(term, Project) or term.matrix.format or term.bias is not None:
            continue
        if span.first == 0 and term.x.width < term.matrix.outputs == span.width == base.width:
            return AddProduct(base, term.x, term.matrix, factor)
    return None


def _turns(steps: Steps) -> dict[int, tuple[int, int]]:
    """Each step's level, and its place among the steps of that level.

    Inputs, and what row-wise steps make of them alone, come just before their first reader. A
    diffusion model has several for each layer, and their buffers would all be alive at once.
    """
    turns = {index: (level, index) for index, level in _levels(steps).items()}
    needed: dict[int, tuple[int, int]] = {}
    last = max(steps)
    for index, step in reversed(steps.items()):
        if turns[index][0] == 0 and index in needed:
            level, place = needed[index]
            turns[index] = (level - 1, last) if level % 2 else (level, place)
        for buffer in _buffers(step):
            needed[buffer] = min(turns[index], needed.get(buffer, turns[index]))
    return turns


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
