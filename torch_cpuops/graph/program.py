"""Runs steps as one native call (csrc/ops/program_steps.cpp)."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.library import ops
from .schedule import Outputs, job_of, schedule
from .steps import Attend, DeltaNet, Experts, Input, Matrix, Span, Step, Store
from .tape import leaves


class Part(NamedTuple):
    """One rectangle of a ragged batch, with caches of its own.

    The rows of all parts follow one another, each `[batch, tokens]` in row-major order.
    """

    batch: int
    tokens: int
    past: int  # positions before these tokens, padding included
    starts: Tensor | None  # each sequence's first position that is not left padding
    kept: int  # last tokens of each sequence whose result is wanted
    # Two for each of the program's caches: rooms for keys and values, `[batch, heads, room, size]`,
    # or the convolution's and the rule's states.
    caches: list[Tensor]
    firsts: list[int]  # one for each: the position at index 0 of its rooms
    counts: list[Tensor]  # scalars, to which `tokens` is added
    # Empty, or two for each delta net: its convolution's new inputs, `[batch, tokens, channels]`,
    # and its states before each of the last tokens, `[at most tokens, batch, *state_shape]`.
    records: list[Tensor]


class KeyValues(NamedTuple):
    layer: int
    heads: int
    sizes: tuple[int, int]
    window: int | None  # the widest that reads it


class States(NamedTuple):
    layer: int
    conv_shape: tuple[int, int]
    state_shape: tuple[int, int, int]


class Blueprint:
    """The native calls that build a program, for any tensors of the same forms as `tensors`."""

    def __init__(self, steps: Sequence[Step], result: Span, tensors: Sequence[Any] = ()) -> None:
        self.inputs = [index for index, step in enumerate(steps) if isinstance(step, Input)]
        self.calls: list[tuple[str, list[int], Callable[[Sequence[Any]], Any]]] = []
        places = {id(x): place for place, x in enumerate(tensors) if isinstance(x, Tensor)}
        for job in schedule(steps, result):
            first, *_ = job.values()
            name = type(first).__name__
            try:
                calls = tuple((index, *self._fields(index, step)) for index, step in job.items())
            except TypeError as error:
                raise _named(error, name, [*job]) from None
            self.calls.append(
                (name, [*job], _filler((calls,) if job_of(first) else calls[0], places))
            )
        self.result, self.caches = _plain(result), _caches(steps)

    def _fields(self, index: int, step: Step) -> tuple[Any, ...]:
        if isinstance(step, Input):
            return step.width, self.inputs.index(index)
        if isinstance(step, Experts):
            return _plain(step.x), step.route, *_in_order(dict(step.arguments))
        return _plain(step)


class Program:
    """Keeps the memory of the steps' tensors. A wrong step raises ValueError or TypeError."""

    def __init__(self, blueprint: Blueprint, tensors: Sequence[Any] = ()) -> None:
        native = torch.classes.cpuops._Program()
        method = cache(partial(getattr, native))
        for name, indices, fill in blueprint.calls:
            try:
                method(name)(*fill(tensors))
            except (ValueError, TypeError, RuntimeError, AttributeError) as error:
                raise _named(error, name, indices) from None
        native.finish(blueprint.result)
        self.native = native
        self._run, self._inputs, self.caches = native.run, blueprint.inputs, blueprint.caches

    def run(
        self,
        tokens: Tensor | None,
        inputs: Sequence[Tensor],
        parts: Sequence[Part],
        dtype: torch.dtype,
    ) -> Tensor:
        """The result of each kept token, `[sum(batch * kept), width]`, with zeros for padding.

        `tokens` is int64 `[rows]`, and each input `[rows, width]`. Wrong arguments raise before
        anything is written. After a RuntimeError the caches are void.
        """
        if len(inputs) != len(self._inputs):
            raise ValueError(f"inputs must have {len(self._inputs)} tensors, got {len(inputs)}")
        return self._run(tokens, inputs, parts, dtype)


def _named(error: Exception, name: str, indices: list[int]) -> Exception:
    kind = ValueError if isinstance(error, ValueError) else TypeError
    cause = str(error).partition("\n")[0]
    return kind(f"{name} at step {', '.join(map(str, indices))}: {cause}")


def _filler(value: Any, places: dict[int, int]) -> Callable[[Sequence[Any]], Any]:
    """What gives `value` with other tensors at these places."""
    if id(value) in places:
        return itemgetter(places[id(value)])
    if not isinstance(value, tuple) or not any(id(x) in places for _, x in leaves(value)):
        return lambda _: value
    fillers = [_filler(each, places) for each in value]
    return lambda tensors: tuple([fill(tensors) for fill in fillers])


def _plain(value: Any) -> Any:
    """With tuples in place of dataclasses."""
    if isinstance(value, Step | Span | Matrix | Outputs):
        value = tuple(vars(value).values())
    return tuple(map(_plain, value)) if isinstance(value, tuple) else value


def _in_order(given: dict[str, Any]) -> list[Any]:
    """The arguments of `packed_experts` that a step has, with the op's defaults."""
    values = []
    for argument in ops.packed_experts.default._schema.arguments:
        if argument.name in given or argument.has_default_value():
            values.append(given.pop(argument.name, argument.default_value))
        elif argument.name not in ("x", "indices", "weights"):
            raise TypeError(f"arguments must name {argument.name}")
    if given:
        raise TypeError(f"arguments must be those of packed_experts, got {[*given]}")
    return values


def _caches(steps: Sequence[Step]) -> list[KeyValues | States]:
    windows: dict[int, list[Any]] = {}
    for step in steps:
        if isinstance(step, Attend):
            windows.setdefault(step.layer, []).append(step.window)
    caches: list[KeyValues | States] = []
    for step in steps:
        if isinstance(step, Store):
            sizes = step.keys.width // step.heads, step.values.width // step.heads
            own = windows.get(step.layer, [None])
            caches.append(
                KeyValues(step.layer, step.heads, sizes, None if None in own else max(own))
            )
        elif isinstance(step, DeltaNet):
            channels, _, taps = step.conv_weight.shape
            caches.append(States(step.layer, (channels, taps), step.state_shape))
    return caches
