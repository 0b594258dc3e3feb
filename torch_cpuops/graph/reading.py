"""A model's programs as it is now: recorded and matched once, and only replayed after that."""

import weakref
from collections import Counter
from collections.abc import Callable
from contextlib import closing, suppress
from functools import cached_property, partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from .matcher import Match, Matches, is_table
from .probes import failure_means
from .program import Program
from .recorder import Changed, Recorder
from .steps import Attend, DeltaNet, Embed, Step, Store
from .tape import Region
from .twins import RecordedTwin

# Batch, tokens and the tokens before them: some of a prompt, and a step of an answer.
_SHAPES = ((2, 3, 2), (1, 1, 4))


class Seams(Protocol):
    """What a library of models adds: where its attention and its cache become leaves."""

    def adjust(self, module: Any) -> None: ...
    def is_idle(self, hook: Any) -> bool: ...
    def logits(
        self, model: Any, recorder: Recorder, past: int, tokens: Tensor, positions: Tensor
    ) -> Tensor: ...


class Bound(NamedTuple):
    program: Program
    match: Match
    embeddings: list[Tensor]  # the dense tables that it looks tokens up in


class _Known(NamedTuple):
    code: list[Any]
    recordings: list[list[Region]]
    matches: Matches


_known: weakref.WeakKeyDictionary[nn.Module, _Known] = weakref.WeakKeyDictionary()


class Reading:
    """Raises `NotEquivalent` if the model cannot be recorded at all."""

    def __init__(self, model: nn.Module, seams: Seams) -> None:
        with failure_means("it could not be recorded"):
            known, recorder = _replayed(model, seams) or _recorded(model, seams)
        _known[model] = known
        self.signature: object = known.matches  # the same for as long as the model does the same
        self.regions, self.weights = recorder.regions, recorder.weights
        self._found, self._constants = known.matches.found, recorder.constants
        self._layers = [region for region in self.regions[1:] if not is_table(region)]
        self.whole = self._bind(0, lambda steps: None)

    @cached_property
    def layers(self) -> dict[str, Bound | str]:
        """Each on its own, for the model's own code to call, or the reason against that."""
        calls = Counter(region.name for region in self._layers)
        writers = Counter(layer for r in self._layers for layer in _written(self._steps(r.number)))

        def obstacle(region: Region, steps: list[Step]) -> str | None:
            written = _written(steps)
            if calls[region.name] > 1 or any(writers[layer] > 1 for layer in written):
                return "it shares its layer of the cache with another call"
            reads_others = any(isinstance(s, Attend) and s.layer not in written for s in steps)
            if region.writes_arguments or reads_others:
                return "it shares values with other layers, and not all of the model is native"
            return None

        return {r.name: self._bind(r.number, lambda s, r=r: obstacle(r, s)) for r in self._layers}  # type: ignore[misc]

    @property
    def layer_names(self) -> list[str]:
        return list(dict.fromkeys(region.name for region in self._layers))

    @property
    def dtype(self) -> torch.dtype:
        """Of the hidden states."""
        region = (self._layers or self.regions)[0]
        return next(iter(region.results.values())).dtype or torch.float32

    def _steps(self, number: int) -> list[Step]:
        match = self._found[number]
        return match.bound(self._constants, number) if isinstance(match, Match) else []

    def _bind(self, number: int, obstacle: Callable[[list[Step]], str | None]) -> Bound | str:
        match, steps = self._found[number], self._steps(number)
        if not isinstance(match, Match):
            return str(match)
        tables = [s.table.data for s in steps if isinstance(s, Embed) and not s.table.format]
        try:
            return obstacle(steps) or Bound(Program(steps, match.result), match, tables)
        except (TypeError, ValueError) as error:
            return str(error)


def _written(steps: list[Step]) -> list[int]:
    return [step.layer for step in steps if isinstance(step, Store | DeltaNet)]


def _replayed(model: nn.Module, seams: Seams) -> tuple[_Known, Recorder] | None:
    if (known := _known.get(model)) is None:
        return None
    with suppress(Changed), closing(RecordedTwin(model, seams.adjust, seams.is_idle)) as twin:
        if twin.code == known.code:
            return known, _run(twin, seams, [Recorder(each) for each in known.recordings])[0]
    return None


def _recorded(model: nn.Module, seams: Seams) -> tuple[_Known, Recorder]:
    with closing(RecordedTwin(model, seams.adjust, seams.is_idle)) as twin:
        recorders = _run(twin, seams, [Recorder() for _ in _SHAPES])
    matches = Matches(recorders, [shape[:2] for shape in _SHAPES])
    return _Known(twin.code, [each.regions for each in recorders], matches), recorders[0]


def _run(twin: RecordedTwin, seams: Seams, recorders: list[Recorder]) -> list[Recorder]:
    for recorder, (batch, length, past) in zip(recorders, _SHAPES, strict=True):
        twin.recorder = recorder
        with torch.inference_mode(False):
            tokens = torch.zeros(batch, length, dtype=torch.long, device="cpu")
            positions = tokens + torch.arange(past, past + length, device="cpu")
        recorder.record(partial(seams.logits, twin.model, recorder, past), tokens, positions)
    return recorders
