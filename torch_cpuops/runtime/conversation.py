"""One sequence's cache, and the earlier places that it can go on from.

Attention can be rewound to any position whose keys it still holds. A recurrent state cannot, nor
can a window that has slid on, so these go on from snapshots.
"""

import copy
import itertools
import operator
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .failures import voiding
from .protocols import Cache, Chunk, Plan
from .rooms import Rooms

_MOST_SNAPSHOTS = 8

Snapshot = dict[int, Any]  # by index, the layers that cannot be rewound; never written


class Conversation:
    def __init__(self, cache: Cache, prompt: list[int]) -> None:
        self.cache = cache
        self.tokens = list(prompt)  # its user adds the answer
        self.prompt_length = len(prompt)
        self.computed = 0  # tokens in the cache
        self.reused = 0  # tokens of the prompt
        self.nbytes = 0  # once it is settled
        self.stops: list[int] = []  # the positions ahead that are worth a snapshot, in order
        self.era: object = None  # of the prefix cache that may keep it
        self.key: Hashable = None  # only turns under the same one may go on from it
        self._trial: int | None = None  # from here on, the cache may hold a wrong draft
        self._saved: list[Tensor] = []  # the states at that position
        self._snapshots: dict[int, Snapshot] = {}  # by position, in order
        layers = dict(enumerate(cache.layers))
        self._rooms = [i for i, layer in layers.items() if isinstance(layer, Rooms)]
        self._windows = [i for i in self._rooms if layers[i].window]
        self._states = [i for i in layers if i not in self._rooms and [*tensors_in(layers[i])]]
        for i in self._rooms:
            layers[i].expected = len(prompt)

    @property
    def has_states(self) -> bool:
        return bool(self._states)

    def next_chunk(self, most: int) -> list[int]:
        """Tokens that the cache lacks, up to the next stop."""
        start = self.computed
        return self.tokens[start : min([start + most, *self.stops])]

    def stop_at(self, *positions: int) -> None:
        if self._states or self._windows:
            self.stops = sorted({at for at in positions if at > self.reused})

    def note_step(self, tokens: int) -> None:
        self.computed += tokens
        if self.stops and self.stops[0] == self.computed:
            states = {i: copy.deepcopy(self.cache.layers[i]) for i in self._states}
            self._snapshot(self.stops.pop(0), states)

    def begin_trial(self) -> None:
        """Before a step whose last tokens are a draft."""
        states = self._state_tensors()
        self._saved = self._saved or [torch.empty_like(x) for x in states]
        for saved, x in zip(self._saved, states, strict=True):
            saved.copy_(x)
        self._trial = self.computed

    def end_trial(self, right: int) -> None:
        """Takes back what follows the first `right` tokens. States take back the whole step."""
        if self._trial is not None and right < self.computed:
            self.computed = self._trial if self._states else right
            for saved, x in zip(self._saved, self._state_tensors(), strict=True):
                x.copy_(saved)
            for i in self._rooms:
                self.cache.layers[i].rewind(self.computed)
        self._trial = None

    def _state_tensors(self) -> list[Tensor]:
        return [*tensors_in([self.cache.layers[i] for i in self._states])]

    def _snapshot(self, position: int, states: Snapshot) -> None:
        windows = {i: self.cache.layers[i].view(position) for i in self._windows}
        self._snapshots[position] = states | windows

    def shared_with(self, tokens: list[int]) -> int:
        differing = itertools.compress(itertools.count(), map(operator.ne, self.tokens, tokens))
        return next(differing, min(len(self.tokens), len(tokens)))

    def resumable(self, shared: int) -> int:
        """The last position up to `shared` that it can go on from."""
        if not self._states and all(self.cache.layers[i].reaches(shared) for i in self._windows):
            return shared
        return max((position for position in self._snapshots if position <= shared), default=0)

    def resumable_later(self, shared: int) -> int:
        """Likewise, among the positions of its prompt that are still to come."""
        if self._states or self._windows:
            return max((position for position in self.stops if position <= shared), default=0)
        return shared

    def start_from(self, other: "Conversation", position: int, takes_rooms: bool) -> None:
        """With `takes_rooms` it appends in the other's memory, which ends that one."""
        layers, snapshot = self.cache.layers, other._snapshots.get(position, {})
        for i in self._rooms:
            theirs = other.cache.layers[i]
            if takes_rooms and theirs.reaches(position):
                theirs.rewind(position)
                layers[i], theirs.expected = theirs, self.prompt_length
            else:
                source = theirs if theirs.reaches(position) else snapshot[i]
                layers[i] = source.fork(position, self.prompt_length - position)
        for i in self._states:
            layers[i] = copy.deepcopy(snapshot[i])
        self._snapshots = {at: {**each} for at, each in other._snapshots.items() if at <= position}
        self._share_windows()
        self.reused = self.computed = position

    def _share_windows(self) -> None:
        """A snapshot's window is a view of these rooms while they hold it, and else its own."""
        for position, snapshot in self._snapshots.items():
            for i in self._windows:
                if self.cache.layers[i].reaches(position):
                    snapshot[i] = self.cache.layers[i].view(position)
                else:
                    snapshot[i].trim()

    def settle(self, most_bytes: int) -> None:
        """Ends a turn. If a step failed, what all layers had before it is still sound."""
        layers, computed, self._saved = self.cache.layers, int(self.cache.get_seq_length()), []
        is_whole = self._trial is None and not any(layers[i].is_void for i in self._rooms)
        sound = len(self.tokens) if self._trial is None else self._trial
        length = min(sound, computed, *(layers[i].length for i in self._rooms))
        for i in self._rooms:
            layers[i].is_void = False
        if (self._states or self._windows) and is_whole and length == computed > 0:
            self._snapshot(length, {i: layers[i] for i in self._states})
        for i in self._states:  # only the snapshots are of further use
            layers[i] = None
        self._share_windows()
        self._drop_snapshots(most_bytes)
        del self.tokens[self.resumable(length) :]
        self.nbytes = self.size()

    def _drop_snapshots(self, most_bytes: int) -> None:
        """The second and those after it go first, as the first is the most shared."""
        while len(self._snapshots) > _MOST_SNAPSHOTS:
            del self._snapshots[list(self._snapshots)[1]]
        while len(self._snapshots) > 1 and self.size() > most_bytes:
            settled = self.resumable(self.prompt_length - 1)
            del self._snapshots[next(at for at in self._snapshots if at != settled)]

    def size(self) -> int:
        storages = [x.untyped_storage() for x in tensors_in([self.cache.layers, self._snapshots])]
        return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def step_turns(plan: Plan, turns: Sequence[Conversation], chunks: Sequence[Chunk]) -> Tensor:
    """One step of the plan, with the snapshots that fall due."""
    with torch.inference_mode(False), torch.no_grad():
        with voiding([turn.cache for turn in turns]):
            logits = plan.step(chunks)
        for turn, chunk in zip(turns, chunks, strict=True):
            turn.note_step(len(chunk.tokens))
    return logits


def tensors_in(holder: Any) -> Iterator[Tensor]:
    if isinstance(holder, Tensor):
        yield holder
    elif isinstance(holder, list | tuple | dict):
        for each in holder.values() if isinstance(holder, dict) else holder:
            yield from tensors_in(each)
    elif hasattr(holder, "__dict__"):
        yield from tensors_in(vars(holder))
