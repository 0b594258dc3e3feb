"""From recordings of a model to the steps of each layer, and of the whole if that is possible.

Python may branch on a shape, so a model is recorded at several, and all must give the same steps.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from .builder import Builder, inline, rebuilt
from .constants import Constant, Constants
from .patterns import PATTERNS
from .patterns.attention import add_store
from .places import in_span, leading_rows, rows_of
from .probes import NotEquivalent, failure_means
from .recorder import Recorder
from .steps import DeltaNet, Embed, Matrix, Span, Step
from .tape import Node, Path, Region, Source, Value, at, mapped


class Match:
    """Steps whose constants are yet to be bound."""

    def __init__(self, builder: Builder, result: Span, path: Path) -> None:
        self.steps, self.inputs = builder.steps, builder.inputs
        self.result, self.result_path = result, path
        self.renumbering, *others = builder.renumbering or [None]
        if not all(_are_equal(self.renumbering, each) for each in others):
            raise NotEquivalent("it renumbers the tokens in several ways")
        value = builder.region.results[path]
        self.dtype, self.trailing = value.dtype or torch.float32, value.shape[2:]
        places: dict[Any, int] = {}
        for step in self.steps:
            rebuilt(step, lambda x: type(x) is Constant and places.setdefault(x, len(places)))
        self.constants: list[Constant] = list(places)
        tables = (step.table for step in self.steps if isinstance(step, Embed))
        self.dense_tables = [places[table.data] for table in tables if not table.format]

    def bound(self, values: Sequence[Any]) -> list[Step]:
        """With a value for each of `constants`."""
        by_constant = dict(zip(self.constants, values, strict=True))
        return [rebuilt(step, lambda part: by_constant.get(part, part)) for step in self.steps]


@dataclass(frozen=True)
class Stand:
    """For an argument of a table's module: the positions, or hidden states that lend a dtype."""

    leading: tuple[int, ...]  # axes before the batch
    trailing: tuple[int, ...]  # and after the tokens
    dtype: Any


@dataclass(frozen=True)
class Table:
    """An input that depends on the positions alone, and that the model's own module computes."""

    region: int
    call: Any  # its args and kwargs
    path: Path  # into its result


class Matches:
    """Each region's `Match` or the reason that it has none. The first is the whole model's."""

    def __init__(self, recorders: Sequence[Recorder], shapes: Sequence[tuple[int, int]]) -> None:
        with torch.inference_mode(False), torch.no_grad():
            self.found, *others = map(_match_all, recorders, shapes)
        first, own = recorders[0], Constants(recorders[0].regions, recorders[0].constants)
        for recorder, found in zip(recorders[1:], others, strict=True):
            if [r.name for r in recorder.regions] != [r.name for r in first.regions]:
                raise NotEquivalent("it calls other layers for one token than for several")
            other = Constants(recorder.regions, recorder.constants)
            for number, (ours, theirs) in enumerate(zip(self.found, found, strict=True)):
                if not isinstance(ours, Match):
                    continue
                if not isinstance(theirs, Match):
                    self.found[number] = theirs
                elif not _are_equal(_facts(ours, own, number), _facts(theirs, other, number)):
                    self.found[number] = "what it computes depends on the shape of the call"


def is_table(region: Region) -> bool:
    sources = {value.source for value in region.results.values()}
    return region.refusal is None and sources == {Source.POSITIONS}


def _match_all(recorder: Recorder, shape: tuple[int, int]) -> list[Match | str | None]:
    whole, *inner = recorder.regions
    found: list[Match | str | None] = [None]
    for region in inner:
        if region.refusal or region.liberty or is_table(region):
            found.append(region.refusal or region.liberty)
        else:
            found.append(_match_layer(_Layer(region.key(), shape, region)))

    def match_call(builder: Builder, value: Value) -> Tensor | None:
        node: Any = value.node
        if not isinstance(node.function, Region):
            return None
        path = list(node.function.results)[node.outputs.index(value)]
        if is_table(node.function):
            return builder.input(_table(builder, node, path), value.shape)
        return _call(builder, node, found[node.function.number], path, value)

    found[0] = (
        whole.refusal or whole.liberty or _match(Builder(whole, shape, (match_call, *PATTERNS)))
    )
    return found


@dataclass(frozen=True)
class _Layer:
    key: Hashable
    shape: tuple[int, int]
    region: Region = field(compare=False)


@lru_cache(maxsize=64)
def _match_layer(layer: _Layer) -> Match | str:
    """Once for all the layers that do the same, in any model."""
    return _match(Builder(layer.region, layer.shape, PATTERNS))


def _match(builder: Builder) -> Match | str:
    region = builder.region
    try:
        with failure_means("it could not be matched"):
            for node in region.nodes:  # in their order, and whether or not the result needs them
                if node.name == "store":
                    add_store(builder, *node.args[:3])
                elif isinstance(node.function, Region) and not is_table(node.function):
                    builder.places(node.outputs[0])
            path, result = next(iter(region.results.items()))
            places = builder.places(result)
            if not torch.equal(rows_of(places), leading_rows(result.shape, *builder.shape)):
                raise NotEquivalent("it gives the tokens in another order")
            kept = sum(node.name == "keep_state" for node in region.nodes)
            if region.number and kept != sum(isinstance(step, DeltaNet) for step in builder.steps):
                raise NotEquivalent("it keeps a state that no step does")
            return Match(builder, builder.span(places), path)
    except NotEquivalent as reason:
        return str(reason)


def _call(builder: Builder, node: Node, match: Any, path: Path, value: Value) -> Tensor:
    region: Region = node.function
    if not isinstance(match, Match):
        raise NotEquivalent(f"{region.name} runs as ordinary modules")
    if path != match.result_path:
        raise NotEquivalent(f"it takes a second result from {region.name}")
    inputs = []
    for argument in match.inputs:
        given = at((node.args, node.kwargs), argument)
        places = builder.places(given)
        if not torch.equal(rows_of(places), leading_rows(given.shape, *builder.shape)):
            raise NotEquivalent(f"it gives {region.name} the tokens in another order")
        inputs.append(builder.span(places))
    ours = inline(builder, match.steps, inputs, region.number)
    return in_span(ours(match.result), leading_rows(value.shape, *builder.shape), builder.rows)


def _table(builder: Builder, node: Node, path: Path) -> Table:
    def stand(x: Any) -> Any:
        if x is ... or (isinstance(x, Value) and not x.source):
            raise NotEquivalent(f"it gives {node.function.name} more than the positions")
        if not isinstance(x, Value):
            return x
        if x.source is Source.TOKENS:
            return Stand((), x.shape[2:], x.dtype)
        rows = builder.rows_moved_to(x, builder.region.arguments[0, 1])
        in_order = torch.arange(builder.rows).view(builder.shape)
        if rows.shape[-2:] != in_order.shape or not bool((rows == in_order).all()):
            raise NotEquivalent("it rearranges the positions")
        return Stand(x.shape[:-2], (), x.dtype)

    return Table(node.function.number, mapped((node.args, node.kwargs), stand), path)


def _facts(match: Match, constants: Constants, number: int) -> Any:
    steps = match.bound([constants.of(each, number) for each in match.constants])
    ends = match.result, match.result_path, match.dtype, match.trailing
    return steps, match.inputs, match.renumbering, ends


def _are_equal(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, Tensor):
        return a.is_set_to(b) or (a.dtype is b.dtype and torch.equal(a, b))
    if isinstance(a, tuple | list):
        return len(a) == len(b) and all(map(_are_equal, a, b))
    if isinstance(a, Step | Matrix):
        return _are_equal([*vars(a).values()], [*vars(b).values()])
    return bool(a == b)
