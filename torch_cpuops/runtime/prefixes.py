"""Keeps what a model has computed of conversations, so that a turn starts where they part."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager

import torch

from .advancing import TOKENS_PER_STEP
from .conversation import Conversation, step_turns
from .fingerprint import Fingerprint
from .protocols import Cache, Chunk, Plan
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
        self._era = object()  # A turn that began in another is not kept.
        self._fingerprint: Fingerprint | None = None  # of the model that computed them
        self._held_dtype = dtype
        self._lock = threading.RLock()

    @abstractmethod
    def _new_cache(self, plan: Plan, dtype: torch.dtype | None) -> Cache: ...

    @property
    def nbytes(self) -> int:
        return sum(conversation.nbytes for conversation in self._conversations)

    def clear(self) -> None:
        with self._lock:
            self._conversations, self._fingerprint, self._era = [], None, object()

    def shrink(self, most_bytes: int) -> None:
        with self._lock:
            while self._conversations and self.nbytes > most_bytes:
                del self._conversations[0]

    @contextmanager
    def resume(self, prompt: list[int], plan: Plan) -> Iterator[Conversation]:
        """`begin` and `end`, on a model that may have changed. The turn is past its last stop."""
        now = None
        if self.max_bytes and len(prompt) <= plan.repeatable_length:
            with torch.inference_mode(False), torch.no_grad():
                now = Fingerprint(plan, self._new_cache(plan, torch.float32))  # cannot overflow
        with self._lock:
            old = self._fingerprint if self.dtype == self._held_dtype else None
            if now and not (old and old.logits == now.logits and old.fits(plan, prompt)):
                now.fits(plan, prompt)
                self.clear()
                self._fingerprint, self._held_dtype = now, self.dtype
            turn = self.begin(prompt, plan)
        try:
            while turn.stops:
                step_turns(plan, [turn], [Chunk(turn.next_chunk(TOKENS_PER_STEP), turn.cache, 0)])
            yield turn
        finally:
            turn.computed = int(turn.cache.get_seq_length())
            with self._lock:
                if self.end(turn, plan) and not self._is_unchanged(plan, turn.tokens):
                    self.clear()

    def _is_unchanged(self, plan: Plan, tokens: list[int]) -> bool:
        return self._fingerprint is not None and self._fingerprint.fits(plan, tokens)

    @torch.inference_mode(False)
    def cold(self, prompt: list[int], plan: Plan) -> Conversation:
        """A turn that shares nothing."""
        return Conversation(self._new_cache(plan, self.dtype), prompt)

    @torch.inference_mode(False)
    @torch.no_grad()
    def begin(
        self,
        prompt: list[int],
        plan: Plan,
        key: Hashable = None,
        running: Sequence[Conversation] = (),
        most: int = -1,
    ) -> Conversation:
        """A turn whose cache holds the longest start of `prompt[:most]` that is known.

        By default the last token is left to compute, for its logits.
        """
        turn, self.reused = self.cold(prompt, plan), 0
        if not (self.max_bytes and plan.repeatable_length):
            self.clear()
        elif len(prompt) <= plan.repeatable_length:
            with self._lock:
                turn.era, turn.key = self._era, key
                running = [each for each in running if each.computed <= plan.repeatable_length]
                parting = self._go_on(turn, prompt[:most], running)
            is_far = parting >= turn.reused + 4 * _UNSETTLED_TOKENS
            turn.stop_at(parting if is_far else 0, len(prompt) - _UNSETTLED_TOKENS)
            self.reused = turn.reused
        return turn

    def _go_on(self, turn: Conversation, known: list[int], running: list[Conversation]) -> int:
        """Starts it from the closest conversation. Returns where it parts from all of them."""
        found = [(each, each.shared_with(known)) for each in reversed(self._conversations)]
        found += [(each, min(each.shared_with(known), each.computed)) for each in running]
        found = [pair for pair in found if (pair[0].key, pair[0].era) == (turn.key, turn.era)]
        if not found:
            return 0
        best, shared = max(found, key=lambda pair: pair[0].resumable(pair[1]))
        if position := best.resumable(shared):
            # Going on in its memory saves a copy, and is worth the loss of a short end.
            is_continued = best not in running and position >= 7 / 8 * len(best.tokens)
            if best not in running:
                self._conversations.remove(best)
                self._conversations += [] if is_continued else [best]
            turn.start_from(best, position, takes_rooms=is_continued)
        return max(shared for _, shared in found)

    @torch.inference_mode(False)
    def end(self, turn: Conversation, plan: Plan) -> bool:
        """Keeps the turn if there is room. False if it is not of a kind, or an era, to keep."""
        with self._lock:
            if turn.era is not self._era or turn.computed > plan.repeatable_length > 0:
                return False
            turn.settle(self.max_bytes)
            if turn.tokens and turn.nbytes <= self.max_bytes:
                self._conversations.append(turn)
            del self._conversations[:-_MOST_CONVERSATIONS]
            self.shrink(self.max_bytes)
            return True
