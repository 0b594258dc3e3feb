"""Turns a region's values into steps, from its result backwards, as the patterns ask for them."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from .constants import Constant
from .islands import call, keeps_values, only_moves, require_fresh
from .places import in_buffer, leading_rows, rows_of, spans_of
from .probes import NotEquivalent
from .steps import Experts, Input, Join, Matrix, Span, Step
from .tape import CacheLayer, Node, Region, Source, Value

# The places of a value that it has made steps for, or None if the value is not of its kind.
Pattern = Callable[["Builder", Value], Tensor | None]


class Builder:
    def __init__(self, region: Region, shape: tuple[int, int], patterns: Sequence[Pattern]) -> None:
        self.region, self.shape, self._patterns = region, shape, patterns
        self.rows = shape[0] * shape[1]
        self.steps: list[Step] = []
        self.inputs: list[Any] = []  # where each `Input` comes from
        self.renumbering: list[Tensor | None] = []  # of the tokens, for each `Embed`
        self._numbers: dict[Step, int] = {}
        self._places: dict[Value, Tensor] = {}

    def places(self, value: Value) -> Tensor:
        """Makes the steps that compute `value`."""
        if value not in self._places:
            self._places[value] = (
                self._argument(value) if value.node is None else self._match(value)
            )
        return self._places[value]

    def span(self, places: Tensor, signs: Tensor | None = None) -> Span:
        """These elements of each row side by side, which takes a copy unless they lie so."""
        spans, factors = zip(*spans_of(places, self.rows, signs), strict=True)
        if factors == (1.0,):
            return spans[0]
        return Span(self.add(Join(spans, factors)), 0, sum(span.width for span in spans))

    def add(self, step: Step) -> int:
        if isinstance(step, Input) or step not in self._numbers:
            self._numbers[step] = len(self.steps)
            self.steps.append(step)
        return self._numbers[step]

    def result(self, step: Step, like: Tensor) -> Tensor:
        """The places of a step's buffer, for a tensor with the shape and the rows of `like`."""
        return in_buffer(self.add(step), rows_of(like), self.rows)

    def input(self, origin: Any, shape: Sequence[int]) -> Tensor:
        rows = leading_rows(shape, *self.shape)
        self.inputs.append(origin)
        return self.result(Input(rows.numel() // self.rows), rows)

    def constant(self, value: Value | None, form: str = "") -> Any:
        if value is None:
            return None
        if value.source is not Source.CONSTANT:
            raise NotEquivalent("it has a weight that depends on its input")
        if value.kind not in (Tensor, nn.Parameter, CacheLayer):
            raise NotEquivalent(f"it has a weight that is a {value.kind.__name__}")
        return Constant(value.index, form)

    def rows_moved_to(self, value: Value, argument: Value) -> Tensor:
        """For a value that only rearranges the integer `argument`: each element's row."""
        if value is argument:
            return leading_rows(value.shape, *self.shape)
        if value.node is None or not only_moves(value.node):
            raise NotEquivalent("it computes with the tokens' numbers or positions")
        found = _moved(value.node, lambda each: self.rows_moved_to(each, argument))
        return found[value.node.outputs.index(value)]

    def _argument(self, value: Value) -> Tensor:
        paths = [path for path, each in self.region.arguments.items() if each is value]
        if not paths:
            raise NotEquivalent("it joins a weight, or another layer's tensor, to its values")
        if value.dtype is None or not value.dtype.is_floating_point:
            raise NotEquivalent("it computes with the tokens' numbers or positions")
        return self.input(paths[0], value.shape)

    def _match(self, value: Value) -> Tensor:
        node = value.node
        assert node is not None
        require_fresh(node)
        for pattern in self._patterns:
            if (places := pattern(self, value)) is not None:
                return places
        if only_moves(node):
            return _moved(node, self.places)[node.outputs.index(value)]
        raise NotEquivalent(f"no step computes what its {node.name} does here")


def _moved(node: Node, places: Callable[[Value], Tensor]) -> list[Tensor]:
    require_fresh(node)
    if keeps_values(node):
        return [places(node.inputs[0])]
    return call(node, lambda x: places(x) if isinstance(x, Value) else x)


def rebuilt(part: Any, change: Callable[[Any], Any]) -> Any:
    """A step with `change` applied to each span and constant in it."""
    kind = type(part)
    if kind is Span or kind is Constant:
        return change(part)
    if kind is tuple:
        return tuple([rebuilt(each, change) for each in part])
    if kind is Matrix or isinstance(part, Step):
        return kind(*[rebuilt(each, change) for each in vars(part).values()])
    return part


def inline(builder: Builder, steps: Sequence[Step], inputs: Sequence[Span], region: int) -> Any:
    """Adds another region's steps, and gives what maps its spans to ours."""
    given, buffers = iter(inputs), list[Span]()

    def ours(part: Span | Constant) -> Any:
        if isinstance(part, Constant):
            return dataclasses.replace(part, region=region)
        start = buffers[part.buffer]
        return Span(start.buffer, start.first + part.first, part.width)

    for step in steps:
        if isinstance(step, Experts):
            step = dataclasses.replace(step, route=buffers[step.route].buffer)
        is_input = isinstance(step, Input)
        buffers.append(next(given) if is_input else Span(builder.add(rebuilt(step, ours)), 0, 0))
    return ours
