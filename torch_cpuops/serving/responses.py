"""`/v1/responses`. Nothing is stored, so each request brings its whole conversation."""

import itertools
import json
import secrets
from typing import Any

from .choice import Delta
from .errors import Refusal
from .fields import ConversationFields, Length, unsupported
from .forms import read_form
from .messages import from_response_input, reading
from .model import Order, TextModel
from .parsing import Part
from .reply import Json, Reply

_ECHOED = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "reasoning"}
_ECHOED |= {"text", "tool_choice", "tools", "top_logprobs"}
# For each kind of part: its item's type, the start of that item's id, and the name of its events.
_KINDS = {
    "reasoning": ("reasoning", "rs", "reasoning_text"),
    "content": ("message", "msg", "output_text"),
    "call": ("function_call", "fc", "function_call_arguments"),
}


class _Fields(ConversationFields):
    IGNORED = (
        *(name for name in ConversationFields.IGNORED if name != "metadata"),
        *(
            "access_programs",
            "storage_routing",
            "max_tool_calls",
        ),  # The last counts built-in tools.
    )
    REFUSED = ConversationFields.REFUSED | {
        **dict.fromkeys(("previous_response_id", "conversation", "prompt", "image"), ()),
        "background": (False,),
        "background_options": (),
        "context_management": ([],),
        "truncation": ("disabled",),
    }

    input: Any
    instructions: str | None = None
    max_output_tokens: Length | None = None
    text: dict[str, Any] | None = None
    reasoning: dict[str, Any] | None = None
    include: list[str] | None = None
    metadata: dict[str, Any] | None = None


class Responses(Reply):
    ID_PREFIX = "resp_"
    fields: _Fields

    def __init__(self, model: TextModel, body: bytes) -> None:
        super().__init__(model)
        fields = self.fields = _Fields.read(body, model.name)
        if not fields.input:
            raise ValueError("`input` is empty")
        if (fields.text or {}).get("verbosity") not in (None, "medium"):
            raise unsupported("text.verbosity")
        if unknown := (fields.text or {}).keys() - {"format", "verbosity"}:
            raise unsupported(f"text.{min(unknown)}")
        is_included = "message.output_text.logprobs" in (fields.include or ())
        self._has_logprobs = is_included or fields.top_logprobs > 0
        self._numbers = itertools.count()
        self._output: list[Json] = []  # the items that are done
        # The item that is being written: its first part, its id, and what it has so far.
        self._first: Part | None = None
        self._item_id = ""
        self._texts: list[str] = []
        self._scores: list[Json] = []

    def prepare(self, key: str) -> None:
        fields = self.fields
        form = read_form(fields, (fields.text or {}).get("format"), "text.format")
        with reading("input"):
            messages = from_response_input(fields.input, fields.instructions)
        effort = (fields.reasoning or {}).get("effort")
        turn = self.model.prompter.turn(messages, "input", fields, effort)
        top = fields.top_logprobs if self._has_logprobs else None
        order = Order(fields, key, 1, fields.max_output_tokens, top)
        self.choices = self.model.replies(turn, form, order)

    def opening(self) -> str:
        response = self._response("in_progress")
        return "".join(self._event(name, response=response) for name in ("created", "in_progress"))

    def events(self, index: int, delta: Delta) -> str:
        events, scores = [], self.scores(index, delta.tokens) if self._has_logprobs else []
        for part in delta.parts:
            if self._first is None or self._first.kind != part.kind:
                events += [self._end_item("completed"), self._begin_item(part)]
            self._texts.append(part.text)
            extra = {}
            if part.kind == "content":
                self._scores += scores
                extra, scores = {"logprobs": scores}, []
            events.append(
                self._part_event(f"{_KINDS[part.kind][2]}.delta", delta=part.text, **extra)
            )
            if part.kind == "call":
                events.append(self._end_item("completed"))
        if delta.finish:
            if self._first is None and not self._output:
                events.append(self._begin_item(Part("content", "")))
            self._status = "incomplete" if delta.finish == "length" else "completed"
            events.append(self._end_item(self._status))
        return "".join(events)

    def closing(self) -> str:
        return self._event(self._status, response=self._response(self._status))

    def failure(self, refusal: Refusal) -> str:
        error = {"code": "server_error", "message": refusal.body()["error"]["message"]}
        return self._event("failed", response=self._response("failed") | {"error": error})

    def whole(self, deltas: list[list[Delta]]) -> Json:
        for delta in deltas[0]:
            self.events(0, delta)
        return self._response(self._status)

    def _begin_item(self, part: Part) -> str:
        self._first, self._texts, self._scores = part, [], []
        self._item_id = f"{_KINDS[part.kind][1]}_{secrets.token_hex(16)}"
        item = self._item(part, "in_progress")
        if part.kind == "call":
            return self._item_event("added", item)
        added = self._item_event("added", item | {"content": []})
        return added + self._part_event("content_part.added", part=item["content"][0])

    def _end_item(self, status: str) -> str:
        if (part := self._first) is None:
            return ""
        item, done = self._item(part, status), f"{_KINDS[part.kind][2]}.done"
        if part.kind == "call":
            events = self._part_event(done, name=part.name, arguments=item["arguments"])
        else:
            (content,) = item["content"]
            extra = {"logprobs": self._scores} if part.kind == "content" else {}
            events = self._part_event(done, text=content["text"], **extra)
            events += self._part_event("content_part.done", part=content)
        events += self._item_event("done", item)
        self._output.append(item)
        self._first = None
        return events

    def _item(self, part: Part, status: str) -> Json:
        text = "".join(self._texts)
        item = {"id": self._item_id, "type": _KINDS[part.kind][0], "status": status}
        if part.kind == "call":
            return item | {"call_id": part.id, "name": part.name, "arguments": text}
        content: Json = {"type": _KINDS[part.kind][2], "text": text}
        if part.kind == "reasoning":
            return item | {"summary": [], "content": [content]}
        content |= {"annotations": [], "logprobs": self._scores}
        return item | {"role": "assistant", "content": [content]}

    def _item_event(self, name: str, item: Json) -> str:
        return self._event(f"output_item.{name}", output_index=len(self._output), item=item)

    def _part_event(self, event: str, /, **fields: Any) -> str:
        if self._first and self._first.kind != "call":
            fields["content_index"] = 0
        return self._event(event, item_id=self._item_id, output_index=len(self._output), **fields)

    def _event(self, event: str, /, **fields: Any) -> str:
        if not self.fields.stream:
            return ""
        body = {"type": f"response.{event}", "sequence_number": next(self._numbers), **fields}
        return f"event: response.{event}\ndata: {json.dumps(body)}\n\n"

    def _response(self, status: str) -> Json:
        sampling, is_cut = self.choices[0].request.sampling, status == "incomplete"
        return self.fields.model_dump(include=_ECHOED) | {
            "id": self.id,
            "object": "response",
            "created_at": self.created,
            "model": self.model.name,
            "status": status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": self._output,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "usage": None if status == "in_progress" else self._usage(),
        }

    def _usage(self) -> Json:
        (choice,) = self.choices
        prompt, answer = len(choice.request.prompt), len(choice.request.tokens)
        return {
            "input_tokens": prompt,
            "input_tokens_details": {
                "cached_tokens": choice.request.reused,
                "cache_write_tokens": 0,
            },
            "output_tokens": answer,
            "output_tokens_details": {"reasoning_tokens": choice.reasoning_tokens},
            "total_tokens": prompt + answer,
        }
