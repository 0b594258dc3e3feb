"""One sequence's cache, and the earlier places that it can go on from.

Attention layers can be cropped anywhere. A recurrent state cannot, so a hybrid model goes on only
from a snapshot.
"""

from typing import Any

import torch
from torch import Tensor

from .plan import Plan

_MOST_SNAPSHOTS = 8

Snapshot = list[tuple[Tensor, Tensor]]  # each delta net's two states; never written


class Conversation:
    def __init__(self, cache: Any, prompt: list[int]) -> None:
        self.cache = cache
        self.tokens = list(prompt)  # its user adds the answer
        self.prompt_length = len(prompt)
        self.row_sums = torch.empty(0)  # of the tokens' embeddings, once it is kept
        self._snapshots: dict[int, Snapshot] = {}  # by position, in order
        self._attentions = [layer for layer in cache.layers if hasattr(layer, "rooms")]
        self._nets = [layer for layer in cache.layers if not hasattr(layer, "rooms")]

    @property
    def nbytes(self) -> int:
        rooms = [room for layer in self._attentions for room in layer.rooms if room is not None]
        states = [state for each in self._snapshots.values() for pair in each for state in pair]
        return sum(tensor.untyped_storage().nbytes() for tensor in (*rooms, *states))

    def shared_with(self, tokens: list[int]) -> int:
        pairs = enumerate(zip(self.tokens, tokens, strict=False))
        return next((i for i, (a, b) in pairs if a != b), min(len(self.tokens), len(tokens)))

    def resumable(self, shared: int) -> int:
        """The last position up to `shared` that it can go on from."""
        if not self._nets:
            return shared
        return max((position for position in self._snapshots if position <= shared), default=0)

    def start_from(self, other: "Conversation", position: int, takes_rooms: bool) -> None:
        """With `takes_rooms` it appends in the other's memory, which ends that one."""
        for layer, theirs in zip(self._attentions, other._attentions, strict=True):
            if takes_rooms:
                vars(layer).update(vars(theirs))
                layer.crop(position - layer.length)
            else:
                layer.keys, layer.values = (room[:, :, :position] for room in theirs.rooms)
                _, heads, _, size = layer.keys.shape
                layer.reserve(layer.keys, heads, (size, size), self.prompt_length - position)
        self._snapshots = {at: each for at, each in other._snapshots.items() if at <= position}
        for layer, states in zip(self._nets, self._snapshots.get(position, []), strict=True):
            layer.lazy_initialization(*states)
            layer.conv_states[0], layer.recurrent_states[0] = (state.clone() for state in states)
            layer.has_previous_state[0] = True
            layer.cumulative_length_linear.fill_(position)

    def snapshot_at(self, position: int, plan: Plan) -> None:
        """Computes the prompt up to `position`, if it has states to keep and is not yet there."""
        done = int(self.cache.get_seq_length())
        if self._nets and position > done:
            tokens = torch.tensor([self.tokens[done:position]])
            plan(input_ids=tokens, cache=self.cache, logits_to_keep=1)
            self._snapshots[position] = [(a.clone(), b.clone()) for a, b in self._states()]

    def settle(self, is_whole: bool) -> None:
        """Ends a turn. Unless it is whole, a step may have stopped between two layers."""
        lengths = [layer.length for layer in self._attentions]
        length = min(len(self.tokens), int(self.cache.get_seq_length()), *lengths)
        if self._nets and is_whole and length == int(self.cache.get_seq_length()) > 0:
            self._snapshots[length] = self._states()
        for layer in self._attentions:  # what all layers have is sound, as are the snapshots
            layer.is_void = False
        for layer in self._nets:  # only the snapshots are of further use
            layer.conv_states[0] = layer.recurrent_states[0] = None
        del self.tokens[self.resumable(length) :]

    def shrink_to(self, most_bytes: int) -> None:
        """Drops snapshots: the second and those after it first, as the first is the most shared."""
        while len(self._snapshots) > _MOST_SNAPSHOTS:
            del self._snapshots[list(self._snapshots)[1]]
        while len(self._snapshots) > 1 and self.nbytes > most_bytes:
            settled = self.resumable(self.prompt_length - 1)
            del self._snapshots[next(at for at in self._snapshots if at != settled)]

    def _states(self) -> Snapshot:
        return [(layer.conv_states[0], layer.recurrent_states[0]) for layer in self._nets]
