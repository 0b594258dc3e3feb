"""Runs requests side by side. They join and leave between steps."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .advancing import TOKENS_PER_STEP
from .conversation import Conversation, step_turns
from .prefixes import Prefixes
from .protocols import Plan
from .sampling import Sampling


@dataclass(eq=False)
class Request:
    turn: Conversation
    sampling: Sampling
    generator: torch.Generator | None
    logits: Tensor | None = None  # those that its last token was chosen from

    @property
    def token(self) -> int:
        return self.turn.tokens[-1]


class Engine:
    """For one thread. A request's logits do not depend on the others, or on how steps cut it.

    Args:
        read_model: gives the plan of the model as it is now. Each `add` calls it.
        vocabulary: the number of tokens.
        suppressed: tokens that are never chosen.
    """

    def __init__(
        self,
        read_model: Callable[[], Plan],
        prefixes: Prefixes,
        vocabulary: int,
        suppressed: Sequence[int] = (),
        tokens_per_step: int = TOKENS_PER_STEP,
    ) -> None:
        self.prefixes, self.vocabulary, self.tokens_per_step = prefixes, vocabulary, tokens_per_step
        self.requests: list[Request] = []
        self._read_model, self._suppressed = read_model, dict.fromkeys(suppressed, -torch.inf)

    def add(
        self, prompt: list[int], sampling: Sampling, generator: torch.Generator | None = None
    ) -> Request:
        if not prompt:
            raise ValueError("a prompt needs at least one token")
        for token in (*prompt, *sampling.biases):  # or it would end the other requests of its step
            if not 0 <= token < self.vocabulary:
                raise ValueError(f"token {token} is outside the vocabulary of {self.vocabulary}")
        self._plan = self._read_model()
        sampling = replace(sampling, biases={**sampling.biases, **self._suppressed})
        self.requests.append(Request(self.prefixes.begin(prompt, self._plan), sampling, generator))
        return self.requests[-1]

    def remove(self, request: Request) -> None:
        """Hands its turn to the prefix cache. Nothing else ends an answer."""
        if request in self.requests:
            self.requests.remove(request)
            self.prefixes.end(request.turn, self._plan)

    def step(self) -> list[Request]:
        """Returns the requests that have a new token. If it raises, those that it ran are gone."""
        chunks, answered = self._schedule(), []
        if not chunks:
            return []
        try:
            logits = step_turns(
                self._plan, [(tokens, each.turn) for each, tokens in chunks.items()]
            )
            for request, row in zip(chunks, logits, strict=True):
                turn, history = request.turn, request.turn.tokens
                if turn.computed == len(history):
                    said = len(history) - turn.prompt_length
                    history.append(request.sampling.choose(row, history, request.generator, said))
                    request.logits = row
                    answered.append(request)
        except BaseException:
            for request in chunks:
                self.remove(request)
            raise
        return answered

    def _schedule(self) -> dict[Request, list[int]]:
        """Every answer gets a token. Prompts share the rest of the step, the earliest first."""
        chunks = {each: [each.token] for each in self.requests if each.logits is not None}
        room = max(self.tokens_per_step - len(chunks), 1)
        for request in self.requests:
            if request not in chunks and room > 0:
                # Rotary angles may depend on a step's last position, and a cut would move that.
                length = request.turn.prompt_length
                most = room if length <= self._plan.repeatable_length else length
                chunks[request] = request.turn.next_chunk(most)
                room -= len(chunks[request])
        return chunks

    def stream(
        self, prompt: list[int], sampling: Sampling, generator: torch.Generator | None = None
    ) -> Generator[int, None, None]:
        """An answer's tokens until it is closed, for a caller who has one request at a time."""
        request = self.add(prompt, sampling, generator)
        try:
            while request in self.requests:
                if request in self.step():
                    yield request.token
        finally:
            self.remove(request)
