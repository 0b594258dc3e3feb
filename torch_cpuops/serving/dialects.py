"""The ways in which chat templates have a model write a tool call."""

import json
from dataclasses import dataclass
from typing import Any

from .forms import Schema

_TYPES: dict[type, str] = {str: "string", type(None): "null"}  # The others are all read alike.
_PYTHONS = {"True": "true", "False": "false", "None": "null"}  # as Jinja prints them
NOTES = {"type", "title", "description", "default", "examples"}  # keywords that limit nothing more


@dataclass(frozen=True)
class Dialect:
    signs: tuple[str, ...]  # which a template that speaks it has
    marks: tuple[str, ...]  # before and after a call. Without them, a call is the whole answer.
    arguments_key: str | None  # in a JSON call. Without one, each argument has a tag of its own.
    # For transformers' parser. The groups `start` and `end` take the text around the body.
    start: str
    end: str
    body: dict[str, Any]
    function: Any


_MARKS = "<tool_call>", "</tool_call>"
_JSON = {"content": "text"}  # The parser's own "json" would raise on one that is too deep.
_NAMED = {"name": "{name}", "arguments": "{content}"}
_PARAMETER = r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>"
_DIALECTS = (
    Dialect(  # Qwen3-Coder and Qwen3.5
        signs=("<tool_call>", "<function=", "<parameter="),
        marks=_MARKS,
        arguments_key=None,
        start=r"\s*<tool_call>\s*<function=(?P<name>[^>\n]+)>",
        end=r"</function>\s*</tool_call>\s*",
        body={"content": "xml-inline", "content_args": {"tag_pattern": _PARAMETER}},
        function=_NAMED,
    ),
    Dialect(  # Hermes, Qwen2.5 and Qwen3
        signs=("<tool_call>", "</tool_call>", '{"name": ', '"arguments": '),
        marks=_MARKS,
        arguments_key="arguments",
        start=r"\s*<tool_call>",
        end=r"</tool_call>\s*",
        body=_JSON,
        function="{content}",
    ),
    Dialect(  # Llama 3
        signs=("<|start_header_id|>", '{"name": ', '"parameters": '),
        marks=(),
        arguments_key="parameters",
        start=r'(?:\A|(?<=</think>\s*))\s*\{\s*(?:"type": "function",\s*)?'
        r'"name":\s*"(?P<name>[^"\n]+)",\s*"parameters":',
        end=r"\}\s*\Z",
        body=_JSON,
        function=_NAMED,
    ),
)


def dialect_of(template: str) -> Dialect | None:
    text = template.replace('\\"', '"')
    return next((each for each in _DIALECTS if all(x in text for x in each.signs)), None)


def is_bare(schema: Any) -> bool:
    """Whether a grammar has this argument written in its tag as it is, and not as JSON."""
    is_string = isinstance(schema, dict) and schema.get("type") == "string"
    return is_string and schema.keys() <= {*NOTES, "enum"}


def tagged_value(text: str, schema: Any, root: Schema, is_json: bool) -> Any:
    """An argument's text shows no type, so its schema decides. With `is_json`, a grammar has."""
    try:
        value = json.loads(_PYTHONS.get(text.strip(), text))
    except (ValueError, RecursionError):
        return text
    if is_json:
        return value
    types = _types(schema, root)
    is_text = "string" in types and (value is not None or "null" not in types)
    return text if is_text or not types else value


def _types(schema: Any, root: Schema) -> set[str]:
    """Those that it names, also through references and unions."""
    types, pending, seen = set(), [schema], set()
    while pending:
        if not isinstance(each := pending.pop(), dict) or id(each) in seen:
            continue
        seen.add(id(each))
        types |= {str(name) for name in _listed(each.get("type", []))}
        values = _listed(each.get("enum", [])) + ([each["const"]] if "const" in each else [])
        types |= {_TYPES.get(type(value), "other") for value in values}
        pending += [x for key in ("anyOf", "oneOf", "allOf") for x in _listed(each.get(key))]
        if "$ref" in each:
            target: Any = root
            for key in str(each["$ref"]).split("/")[1:]:
                target = target.get(key) if isinstance(target, dict) else None
            pending.append(target)
    return types


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
