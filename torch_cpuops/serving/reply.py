"""What the routes that generate have in common."""

import json
import secrets
import time
from abc import ABC, abstractmethod
from typing import Any, ClassVar

from .choice import Choice, Delta
from .errors import Refusal
from .fields import AnswerFields
from .model import TextModel

Json = dict[str, Any]


class Reply(ABC):
    """Its constructor reads a request's body. Then it writes deltas as a stream, or as a whole."""

    ID_PREFIX: ClassVar[str]
    fields: AnswerFields
    choices: list[Choice]

    def __init__(self, model: TextModel) -> None:
        self.model = model
        self.id, self.created = self.ID_PREFIX + secrets.token_hex(16), int(time.time())

    @property
    def count(self) -> int:
        """Of answers."""
        return 1

    @abstractmethod
    def prepare(self, key: str) -> None:
        """Sets `choices`. This is the slow part, for a request that has its places in the queue."""

    @abstractmethod
    def opening(self) -> str: ...

    @abstractmethod
    def events(self, index: int, delta: Delta) -> str: ...

    @abstractmethod
    def closing(self) -> str: ...

    @abstractmethod
    def failure(self, refusal: Refusal) -> str: ...

    @abstractmethod
    def whole(self, deltas: list[list[Delta]]) -> Json:
        """From each choice's."""

    def scores(self, index: int, places: range) -> list[Json]:
        """The log-probabilities of these tokens of an answer, less its end token."""
        request, entry = self.choices[index].request, self.model.vocabulary.entry
        pairs = ((request.tokens[place], request.logprobs[place]) for place in places)
        return [entry(*pair) for pair in pairs if pair[0] not in request.end_tokens]


class ChoicesReply(Reply):
    """The envelope of completions and chat completions."""

    OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]
    n: int  # answers to each prompt

    @abstractmethod
    def whole_choice(self, index: int, deltas: list[Delta]) -> Json: ...

    def chunk(self, choices: list[Json], usage: Json | None = None) -> str:
        body = self._envelope(self.CHUNK_OBJECT, choices)
        if self.fields.stream_options.get("include_usage"):
            body["usage"] = usage
        return f"data: {json.dumps(body)}\n\n"

    def opening(self) -> str:
        return ""

    def closing(self) -> str:
        has_usage = self.fields.stream_options.get("include_usage")
        return (self.chunk([], self._usage()) if has_usage else "") + "data: [DONE]\n\n"

    def failure(self, refusal: Refusal) -> str:
        return f"data: {json.dumps(refusal.body())}\n\ndata: [DONE]\n\n"

    def whole(self, deltas: list[list[Delta]]) -> Json:
        choices = [self.whole_choice(*each) for each in enumerate(deltas)]
        return self._envelope(self.OBJECT, choices) | {"usage": self._usage()}

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        names = {"id": self.id, "object": kind, "created": self.created, "model": self.model.name}
        return names | {"choices": choices}

    def _usage(self) -> Json:
        firsts = [choice.request for choice in self.choices[:: self.n]]
        prompts = sum(len(request.prompt) for request in firsts)
        answers = sum(len(choice.request.tokens) for choice in self.choices)
        reasoning = sum(choice.reasoning_tokens for choice in self.choices)
        return {
            "prompt_tokens": prompts,
            "completion_tokens": answers,
            "total_tokens": prompts + answers,
            "prompt_tokens_details": {"cached_tokens": sum(request.reused for request in firsts)},
            "completion_tokens_details": {"reasoning_tokens": reasoning},
        }
