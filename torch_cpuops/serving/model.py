"""A language model as the routes use it: it turns a request's fields into answers to run."""

import secrets
from typing import Any, NamedTuple

import torch

from ..runtime import Engine, Request
from .choice import Choice
from .fields import AnswerFields
from .forms import Form
from .grammar import Grammars, Matcher
from .messages import reading
from .parsing import AnswerParser
from .prompting import Prompter, Turn
from .worker import Worker


class Order(NamedTuple):
    """What the routes ask for in fields of different names."""

    fields: AnswerFields
    key: str  # the client's
    n: int
    max_tokens: int | None
    top_logprobs: int | None
    scores_prompt: bool = False


class TextModel:
    """`sampling`, `max_tokens` and `seed` are for a request that gives none."""

    def __init__(
        self,
        name: str,
        prompter: Prompter,
        engine: Engine,
        end_tokens: list[int],
        sampling: dict[str, Any],
        max_tokens: int,
        seed: int | None = None,
    ) -> None:
        self.name, self.prompter, self.vocabulary = name, prompter, prompter.vocabulary
        self._engine, self._end_tokens = engine, frozenset(end_tokens)
        self._sampling, self._max_tokens, self._seed = sampling, max_tokens, seed
        self._grammars = Grammars(prompter.tokenizer, end_tokens, prompter.dialect, prompter.marks)
        self.worker = Worker(engine)

    def completions(self, prompt: list[int], order: Order) -> list[Choice]:
        requests = self._requests(prompt, order, None)
        return [Choice(request, self.vocabulary, order.fields.stop, None) for request in requests]

    def replies(self, turn: Turn, form: Form, order: Order) -> list[Choice]:
        with reading("tools"):
            matcher = self._grammars.matcher(form, turn.reasoning)
        prompter, is_open, is_held = self.prompter, turn.reasoning == "open", matcher is not None
        parsing = prompter.tokenizer, prompter.dialect, prompter.marks, form, is_open, is_held
        return [
            Choice(request, self.vocabulary, order.fields.stop, AnswerParser(*parsing))
            for request in self._requests(turn.prompt, order, matcher)
        ]

    def _requests(self, prompt: list[int], order: Order, matcher: Matcher | None) -> list[Request]:
        fields = order.fields
        sampling = fields.sampling(self._sampling, self._engine.vocabulary)
        room = max(min(self.prompter.context, self._engine.longest) - len(prompt), 1)
        seed = self._seed if fields.seed is None else fields.seed
        seed = secrets.randbits(63) if seed is None or seed == -1 else seed
        requests = [
            Request(
                prompt,
                sampling,
                min(self._max_tokens if order.max_tokens is None else order.max_tokens, room),
                self._end_tokens,
                torch.Generator().manual_seed((seed + index) % (1 << 64)),
                key=(order.key, fields.cache_salt),
                constraint=matcher.copy() if matcher else None,
                top_logprobs=order.top_logprobs,
                scores_prompt=order.scores_prompt,
            )
            for index in range(order.n)
        ]
        self._engine.check(requests[0])
        return requests

    def close(self) -> None:
        self.worker.close()
        self.prompter.close()
