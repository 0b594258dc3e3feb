"""`/v1/chat/completions`."""

from typing import Any

from pydantic import Field

from .choice import Delta
from .fields import Choices, ConversationFields, Length
from .forms import read_form
from .model import Order, TextModel
from .parsing import Part
from .reply import ChoicesReply, Json

_TEXT_FIELDS = {"reasoning": "reasoning_content", "content": "content"}


class _Fields(ConversationFields):
    IGNORED = (*ConversationFields.IGNORED, "prediction")
    REFUSED = ConversationFields.REFUSED | {
        "audio": (),
        "modalities": (["text"],),
        "functions": ([],),
        "function_call": ("none", "auto"),
        "verbosity": ("medium",),
        "web_search_options": (),
    }

    messages: list[dict[str, Any]] = Field(min_length=1)
    n: Choices = 1
    max_tokens: Length | None = None
    max_completion_tokens: Length | None = None
    logprobs: bool = False
    response_format: dict[str, Any] | None = None
    reasoning_effort: str | None = None


class Chat(ChoicesReply):
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "chatcmpl-", "chat.completion", "chat.completion.chunk"
    fields: _Fields

    def __init__(self, model: TextModel, body: bytes) -> None:
        super().__init__(model)
        self.fields = _Fields.read(body, model.name)
        if self.fields.top_logprobs and not self.fields.logprobs:
            raise ValueError("`top_logprobs` needs `logprobs` to be true")
        self.n = self.fields.n
        self._calls = [0] * self.n  # that each stream has had

    @property
    def count(self) -> int:
        return self.n

    def prepare(self, key: str) -> None:
        fields = self.fields
        form = read_form(fields, fields.response_format, "response_format")
        turn = self.model.prompter.turn(
            fields.messages, "messages", fields, fields.reasoning_effort
        )
        length = fields.max_completion_tokens or fields.max_tokens
        top = fields.top_logprobs if fields.logprobs else None
        self.choices = self.model.replies(turn, form, Order(fields, key, self.n, length, top))

    def opening(self) -> str:
        first = {"role": "assistant", "content": ""}
        return "".join(self._chunk(index, first) for index in range(self.n))

    def events(self, index: int, delta: Delta) -> str:
        message, logprobs = _message(delta.parts), self._logprobs(index, delta.tokens)
        for call in message.get("tool_calls", ()):
            call["index"] = self._calls[index]
            self._calls[index] += 1
        has_news = message or (logprobs and logprobs["content"])
        text = self._chunk(index, message, logprobs) if has_news else ""
        return text + self._chunk(index, {}, finish=delta.finish) if delta.finish else text

    def whole_choice(self, index: int, deltas: list[Delta]) -> Json:
        message = _message([part for delta in deltas for part in delta.parts])
        empty = {"role": "assistant", "content": None if "tool_calls" in message else ""}
        return {
            "index": index,
            "message": empty | message | {"refusal": None},
            "logprobs": self._logprobs(index, range(deltas[-1].tokens.stop)),
            "finish_reason": deltas[-1].finish,
        }

    def _chunk(
        self, index: int, delta: Json, logprobs: Json | None = None, finish: str | None = None
    ) -> str:
        choice = {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": finish}
        return self.chunk([choice])

    def _logprobs(self, index: int, places: range) -> Json | None:
        if not self.fields.logprobs:
            return None
        return {"content": self.scores(index, places), "refusal": None}


def _message(parts: list[Part]) -> Json:
    message: Json = {}
    for kind, name in _TEXT_FIELDS.items():
        if text := "".join([part.text for part in parts if part.kind == kind]):
            message[name] = text
    if calls := [part for part in parts if part.kind == "call"]:
        message["tool_calls"] = [
            {"id": x.id, "type": "function", "function": {"name": x.name, "arguments": x.text}}
            for x in calls
        ]
    return message
