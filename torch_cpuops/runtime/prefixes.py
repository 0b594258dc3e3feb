"""Keeps what a model has computed of conversations, so that a turn starts where they part."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from .advancing import TOKENS_PER_STEP
from .conversation import Conversation, step_turns
from .fingerprint import Fingerprint
from .protocols import Cache, Plan
from .rooms import check_cache_dtype

# A template may write a prompt's last tokens differently once the answer follows them.
_UNSETTLED_TOKENS = 16
_MOST_CONVERSATIONS = 64


class Prefixes(ABC):
    def __init__(self, max_bytes: int, dtype: torch.dtype | None) -> None:
        check_cache_dtype(dtype)
        if type(max_bytes) is not int or max_bytes < 0:
            raise ValueError(f"max_bytes must be an integer of at least 0, got {max_bytes!r}")
        self.max_bytes, self.dtype = max_bytes, dtype
        self.reused = 0  # tokens of the last prompt
        self._conversations: list[Conversation] = []  # the most recent last
        # Of the model that computed them. A turn that began under another is not kept.
        self._fingerprint: Fingerprint | None = None
        self._held_dtype = dtype
        self._lock = threading.RLock()

    @abstractmethod
    def _new_cache(self, plan: Plan, dtype: torch.dtype | None) -> Cache: ...

    @property
    def nbytes(self) -> int:
        return sum(conversation.nbytes for conversation in self._conversations)

    def clear(self) -> None:
        with self._lock:
            self._conversations, self._fingerprint = [], None

    @contextmanager
    def resume(self, prompt: list[int], plan: Plan) -> Iterator[Conversation]:
        """`begin` and `end`, for a caller who takes no snapshots: the turn is past its last."""
        turn = self.begin(prompt, plan)
        try:
            while turn.stops:
                step_turns(plan, [(turn.next_chunk(TOKENS_PER_STEP), turn)])
            yield turn
        finally:
            self.end(turn, plan)

    @torch.inference_mode(False)
    @torch.no_grad()
    def begin(self, prompt: list[int], plan: Plan) -> Conversation:
        """A turn whose cache holds the longest start of `prompt` that is known."""
        turn, self.reused = Conversation(self._new_cache(plan, self.dtype), prompt), 0
        if not (self.max_bytes and plan.repeatable_length):
            self.clear()
            return turn
        if len(prompt) > plan.repeatable_length:
            return turn
        now = Fingerprint(plan, self._new_cache(plan, torch.float32))  # which cannot overflow
        with self._lock:
            old = self._fingerprint if self.dtype == self._held_dtype else None
            if not (old and old.logits == now.logits and old.fits(plan, prompt)):
                now.fits(plan, prompt)
                self._conversations, self._fingerprint, self._held_dtype = [], now, self.dtype
            turn.era, parting = self._fingerprint, self._go_on(turn)
        is_far = parting >= turn.reused + 4 * _UNSETTLED_TOKENS
        turn.stop_at(parting if is_far else 0, len(prompt) - _UNSETTLED_TOKENS)
        self.reused = turn.reused
        return turn

    def _go_on(self, turn: Conversation) -> int:
        """Starts it from the closest conversation. Returns where it parts from all of them."""
        known = turn.tokens[:-1]  # The last token is always computed, for its logits.
        found = [(each, each.shared_with(known)) for each in reversed(self._conversations)]
        if not found:
            return 0
        best, shared = max(found, key=lambda pair: pair[0].resumable(pair[1]))
        if position := best.resumable(shared):
            # Going on in its memory saves a copy, and is worth the loss of a short end.
            is_continued = position >= 7 / 8 * len(best.tokens)
            self._conversations.remove(best)
            self._conversations += [] if is_continued else [best]
            turn.start_from(best, position, takes_rooms=is_continued)
        return max(shared for _, shared in found)

    @torch.inference_mode(False)
    def end(self, turn: Conversation, plan: Plan) -> None:
        """Keeps the turn, unless the model changed or the cache was cleared during it."""
        with self._lock:
            if self._fingerprint is None or turn.era is not self._fingerprint:
                return
            if turn.computed > plan.repeatable_length > 0:
                return
            turn.settle(self.max_bytes)
            if not self._fingerprint.fits(plan, turn.tokens):
                self.clear()
            elif turn.tokens and turn.nbytes <= self.max_bytes:
                self._conversations.append(turn)
            while self.nbytes > self.max_bytes or len(self._conversations) > _MOST_CONVERSATIONS:
                del self._conversations[0]
