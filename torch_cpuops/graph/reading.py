"""A model's programs as it is now. It is recorded and matched only if it may have changed."""

import weakref
from collections import Counter
from contextlib import closing, suppress
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .constants import Constants
from .matcher import Match, Matches, is_table
from .program import Blueprint, Program
from .recorder import Recorder
from .seams import Seams
from .snapshot import Code, Snapshot
from .steps import Attend, DeltaNet, Step, Store
from .tape import CacheLayer, Region, Value
from .twins import RecordedTwin

# Batch, tokens and the tokens before them: some of a prompt, and a step of an answer.
_SHAPES = ((2, 3, 2), (1, 1, 4))


class Bound(NamedTuple):
    program: Program
    match: Match
    embeddings: list[Tensor]  # the dense tables that it looks tokens up in


class _Recording:
    """What is kept between readings. It has no tensor of the model, and so keeps none alive."""

    def __init__(self, recorders: list[Recorder], earlier: "_Recording | None") -> None:
        layers = [x for x in recorders[0].constants.values() if type(x) is CacheLayer]
        regions = [region for each in recorders for region in each.regions]
        self.key = layers, [(r.name, r.refusal, _has_state(r) or r.key()) for r in regions]
        self.regions, self.is_wary = recorders[0].regions, recorders[0].is_wary
        if earlier is not None and earlier.key == self.key:
            self.matches: Matches = earlier.matches
        else:
            self.matches = Matches(recorders, [shape[:2] for shape in _SHAPES])
        self.blueprints: dict[int, Blueprint] = {}  # by region
        self.facts: Any = None  # of the snapshot for which it holds, if one can tell

    def vouch(self, recorder: Recorder, snapshot: Snapshot, code: Code) -> None:
        """Notes where in a snapshot its weights are, unless they do not tell all."""
        places = {id(x): place for place, x in enumerate(snapshot.tensors)}
        weights = {value: x for value, x in recorder.origins.items() if isinstance(x, Tensor)}
        self.places = {value: places.get(id(x)) for value, x in weights.items()}
        self.others = {value: x for value, x in recorder.origins.items() if value not in weights}
        follows = any(r.follows_weights and not is_table(r) for r in self.regions)
        if not (follows or recorder.is_wary or None in self.places.values()):
            self.code, self.facts = code, snapshot.facts

    def origins(self, snapshot: Snapshot) -> dict[Value, Any] | None:
        if self.facts != snapshot.facts or not self.code.holds():
            return None
        tensors: Any = snapshot.tensors
        return self.others | {value: tensors[place] for value, place in self.places.items()}


_recordings: weakref.WeakKeyDictionary[nn.Module, _Recording] = weakref.WeakKeyDictionary()


class Reading:
    """Raises `NotEquivalent` if the model cannot be recorded at all."""

    def __init__(self, model: nn.Module, seams: Seams) -> None:
        snapshot, recording = Snapshot(model), _recordings.get(model)
        snapshot.add(seams.registered(snapshot.classes))
        if recording is not None and (origins := recording.origins(snapshot)) is not None:
            known = origins
        else:
            code = Code(snapshot.classes, seams.functions())
            recorders = _record(model, seams, snapshot.has_foreign_parts or not code.holds())
            recording = _Recording(recorders, recording)
            recording.vouch(recorders[0], snapshot, code)
            _recordings[model] = recording
            origins, known = recorders[0].origins, recorders[0].constants
        self._recording = recording
        self.regions, self.is_wary = recording.regions, recording.is_wary
        self.signature: object = recording.matches  # the same while the model does the same
        steady = (x for value, x in origins.items() if not _has_state(self.regions[value.region]))
        self.weights = [x for x in steady if isinstance(x, Tensor)]
        self._constants = Constants(self.regions, known)
        self._layers = [region for region in self.regions[1:] if not is_table(region)]
        self.whole = self._bind(0)

    @cached_property
    def layers(self) -> dict[str, Bound | str]:
        """Each on its own, for the model's own code to call, or the reason against that."""
        calls = Counter(region.name for region in self._layers)
        steps = {region: self._steps(region.number) for region in self._layers}
        writers = Counter(layer for own in steps.values() for layer in _written(own))

        def alone(region: Region) -> Bound | str:
            written = _written(steps[region])
            read = {step.layer for step in steps[region] if isinstance(step, Attend)}
            if calls[region.name] > 1 or any(writers[layer] > 1 for layer in written):
                return "it shares its layer of the cache with another call"
            if steps[region] and (region.writes_arguments or not read <= written):
                return "it shares values with other layers, and not all of the model is native"
            values = [*region.arguments.values(), *region.results.values()]
            is_plain = [*region.results] in ([()], [(0,)]) and all(len(v.shape) > 1 for v in values)
            if steps[region] and not (is_plain and values[-1].shape[:2] == _SHAPES[0][:2]):
                return "it does not give one tensor for the batch and the tokens"
            return self._bind(region.number)

        return {region.name: alone(region) for region in self._layers}

    @property
    def layer_names(self) -> list[str]:
        return list(dict.fromkeys(region.name for region in self._layers))

    @property
    def dtype(self) -> torch.dtype:
        """Of the hidden states."""
        region = (self._layers or self.regions)[0]
        return next(iter(region.results.values())).dtype or torch.float32

    def _steps(self, number: int) -> list[Step]:
        match = self._recording.matches.found[number]
        return match.bound(self._values(match, number)) if isinstance(match, Match) else []

    def _values(self, match: Match, number: int) -> list[Any]:
        return [self._constants.of(each, number) for each in match.constants]

    def _bind(self, number: int) -> Bound | str:
        match, blueprints = self._recording.matches.found[number], self._recording.blueprints
        if not isinstance(match, Match):
            return str(match)
        values = self._values(match, number)
        embeddings = [values[place] for place in match.dense_tables]
        if number in blueprints:
            with suppress(ValueError):  # What it fused no longer fits.
                return Bound(Program(blueprints[number], values), match, embeddings)
        try:
            blueprints[number] = Blueprint(match.bound(values), match.result, values)
            return Bound(Program(blueprints[number], values), match, embeddings)
        except (TypeError, ValueError) as error:
            blueprints.pop(number, None)
            return str(error)


def _has_state(region: Region) -> bool:
    """Such a table changes from call to call, while the model stays the same."""
    return region.liberty is not None and is_table(region)


def _written(steps: list[Step]) -> set[int]:
    return {step.layer for step in steps if isinstance(step, Store | DeltaNet)}


def _record(model: nn.Module, seams: Seams, is_wary: bool) -> list[Recorder]:
    recorders = [Recorder(is_wary) for _ in _SHAPES]
    with closing(RecordedTwin(model, seams, is_wary)) as twin:
        for recorder, (batch, length, past) in zip(recorders, _SHAPES, strict=True):
            twin.recorder = recorder
            with torch.inference_mode(False):
                tokens = torch.zeros(batch, length, dtype=torch.long)
                positions = tokens + torch.arange(past, past + length)
            recorder.record(partial(seams.logits, twin.model, recorder, past), tokens, positions)
    return recorders
