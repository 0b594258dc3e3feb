"""One request's way through the steps: the rows that it asks for, and its use of their logits."""

from collections.abc import Mapping
from dataclasses import replace

from torch import Tensor

from .conversation import Conversation
from .drafts import LONGEST_DRAFT, Drafter
from .protocols import Chunk
from .request import Request
from .sampling import logprobs


class Job:
    turn: Conversation  # while it runs

    def __init__(self, request: Request, suppressed: Mapping[int, float]) -> None:
        self.request = request
        self.has_started = False
        self.most_length = len(request.prompt) + request.max_tokens
        # Up to here it runs alone and without drafts, to show whether it is what failed a step.
        self.suspect_until = 0
        self._sampling = replace(request.sampling, biases={**request.sampling.biases, **suppressed})
        self._drafter = Drafter(request.prompt)
        self._draft: list[int] = []

    @property
    def length(self) -> int:
        return len(self.request.prompt) + len(self.request.tokens)

    @property
    def is_answering(self) -> bool:
        return self.turn.computed >= self.turn.prompt_length

    @property
    def is_scoring(self) -> bool:
        request = self.request
        return request.scores_prompt and len(request.prompt_logprobs) < len(request.prompt) - 1

    @property
    def first_wanted(self) -> int:
        """The first position whose logits it still needs."""
        return len(self.request.prompt_logprobs) if self.is_scoring else self.length - 1

    def prompt_chunk(self, most: int) -> Chunk:
        tokens, self._draft = self.turn.next_chunk(most), []
        wanted = self.turn.computed + len(tokens) - self.first_wanted
        return Chunk(tokens, self.turn.cache, min(max(wanted, 0), len(tokens)))

    def answer_chunk(self, least_chance: float, draft_until: int) -> Chunk:
        turn, constraint = self.turn, self.request.constraint
        tokens, self._draft = turn.tokens[turn.computed :], []
        room = min(self.most_length - 1, draft_until) - len(turn.tokens)
        # States that went back for a wrong draft first catch up.
        if room > 0 and len(tokens) == 1 and turn.computed >= self.suspect_until:
            draft = (constraint and constraint.forced()) or self._drafter.draft(least_chance)
            self._draft = draft[: min(room, LONGEST_DRAFT)]
        if self._draft:
            turn.begin_trial()
        return Chunk(tokens + self._draft, turn.cache, 1 + len(self._draft))

    @property
    def has_draft(self) -> bool:
        return bool(self._draft)

    def take(self, logits: Tensor) -> None:
        """Those that its last chunk asked for."""
        request, turn = self.request, self.turn
        if self.is_scoring and len(logits):
            tokens = request.prompt[self.first_wanted + 1 :][: len(logits)]
            request.prompt_logprobs += logprobs(logits[: len(tokens)], tokens, request.top_logprobs)
        if turn.computed < len(turn.tokens):
            return
        if not request.max_tokens:
            request.finish = "length"
            return
        # Each token is drawn as without a draft, whose next row is of use only if it guessed that.
        for row, guess in enumerate([*self._draft, None], -1 - len(self._draft)):
            if self._say(logits[row]) != guess or request.finish:
                break
        if self._draft:
            turn.end_trial(len(turn.tokens) - 1)

    def _say(self, logits: Tensor) -> int:
        request, history, constraint = self.request, self.turn.tokens, self.request.constraint
        allowed = constraint.allowed() if constraint else None
        said = len(request.tokens)
        token = self._sampling.choose(logits, history, request.generator, said, allowed)
        has_ended = token in request.end_tokens
        if constraint and not has_ended:
            constraint.advance(token)
            has_ended = constraint.is_finished()
        if request.top_logprobs is not None:
            request.logprobs += logprobs(logits[None], [token], request.top_logprobs)
        history.append(token)
        request.tokens.append(token)
        self._drafter.add(token)
        if (request.listener and request.listener(request)) or has_ended:
            request.finish = "stop"
        elif said + 1 == request.max_tokens:
            request.finish = "length"
        return token

    def fail(self, error: Exception) -> None:
        self.request.finish, self.request.error = "error", error
