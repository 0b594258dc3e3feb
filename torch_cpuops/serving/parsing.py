"""Parts an answer's text into reasoning, content and tool calls, with transformers' parser."""

import json
import re
import secrets
from typing import Any, Literal, NamedTuple

from ..text import Marks
from .dialects import Dialect, is_bare, tagged_value
from .fields import read_json
from .forms import Form


class Part(NamedTuple):
    kind: Literal["reasoning", "content", "call"]
    text: str  # of a call, its arguments as JSON
    name: str = ""
    id: str = ""


class AnswerParser:
    """Reasoning can only come first. A call that is malformed or unfinished is content."""

    def __init__(
        self,
        tokenizer: Any,
        dialect: Dialect | None,
        marks: Marks,
        form: Form,
        opens_reasoning: bool,
        has_grammar: bool,
    ) -> None:
        self._form, self._has_grammar = form, has_grammar
        self._dialect = dialect if form.tools else None
        fields = _text_fields(marks)
        if self._dialect:
            fields["call"] = _call_field(self._dialect, has_grammar)
        template = {"start_anchor": "\0", "fields": fields}
        prefix = f"\0{marks.opening}" if opens_reasoning else ""
        self._parser = tokenizer.get_response_parser(template, prefix=prefix)
        self._body: list[str] = []
        self.calls = 0

    @property
    def is_complete(self) -> bool:
        return self._form.is_single_call and self.calls > 0

    def feed(self, text: str) -> list[Part]:
        if self._parser is None:
            return [Part("content", text)]
        parts = self._parts(self._parser.feed(text))
        may_call = self._dialect and self._form.schema is None
        if not may_call and any(part.kind == "content" for part in parts):
            parts += self.flush()  # All the rest is content, whatever it spells.
        return parts

    def flush(self) -> list[Part]:
        parser, self._parser = self._parser, None
        return self._parts(parser.finalize()[1]) if parser else []

    def _parts(self, events: list[dict[str, Any]]) -> list[Part]:
        parts = []
        for event in events:
            if self.is_complete:
                break
            if event["type"] == "region_chunk" and event["field"] == "call":
                self._body.append(event["text"])
            elif event["type"] == "region_chunk":
                is_reasoning = event["field"] == "reasoning"
                parts.append(Part("reasoning" if is_reasoning else "content", event["text"]))
            elif event["type"] == "region_close" and event["field"] == "call":
                start, end, body = event["value"]["start"], event["value"]["end"], self._body
                call, self._body = end and self._call(event["value"]["function"]), []
                parts.append(call or Part("content", "".join([start, *body, end])))
        return parts

    def _call(self, function: Any) -> Part | None:
        try:
            function = read_json(function, "a call") if isinstance(function, str) else function
            name, arguments = function["name"], function.get("arguments", {})
            arguments = read_json(arguments, "a call") if isinstance(arguments, str) else arguments
            if name not in self._form.tools or not isinstance(arguments, dict):
                return None
            if self._dialect and not self._dialect.arguments_key:
                arguments = {key: self._typed(name, key, text) for key, text in arguments.items()}
            text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
        except (ValueError, TypeError, KeyError, RecursionError):
            return None
        self.calls += 1
        return Part("call", text, name, f"call_{secrets.token_hex(12)}")

    def _typed(self, name: str, key: str, text: str) -> Any:
        root = self._form.tools[name].parameters
        properties = root.get("properties")
        schema = properties.get(key) if isinstance(properties, dict) else None
        return tagged_value(text, schema, root, self._has_grammar and not is_bare(schema))


def _text_fields(marks: Marks) -> dict[str, Any]:
    opening, closing, skipping = map(re.escape, marks)
    reasoning = {"open_pattern": rf"\A\s*{opening}\s*", "close_pattern": rf"\s*{closing}\s*"}
    unreasoned = {"unreasoned": {"open_pattern": rf"\A{skipping}"}} if skipping else {}
    return {"reasoning": reasoning, "content": {}, **unreasoned}


def _call_field(dialect: Dialect, has_grammar: bool) -> dict[str, Any]:
    # A grammar puts a line break before the mark, which no JSON string that spells it can have.
    line_break = "\n" * (has_grammar and bool(dialect.marks))
    return dialect.body | {
        "open_pattern": f"(?P<start>{dialect.start})(?P<end>)",  # which a cut call leaves empty
        "close_pattern": f"(?P<end>{line_break}{dialect.end})",
        "transform": {"start": "{start}", "end": "{end}", "function": dialect.function},
    }
