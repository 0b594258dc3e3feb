"""From OpenAI's messages to a template's, with nothing dropped."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .._core.text import quoted
from ..text import Message
from .fields import read_json, unsupported

_TEXT_PARTS = ("text", "input_text", "output_text")
_INSTRUCTING = ("system", "developer")
_ROLES = (*_INSTRUCTING, "user", "assistant", "tool")
_KEPT_FIELDS = ("name", "reasoning_content", "reasoning", "thinking")


@contextmanager
def reading(field: str) -> Iterator[None]:
    """Names the field in which a key is missing, or a value has the wrong type."""
    try:
        yield
    except KeyError as error:
        raise ValueError(f"`{field}` lacks the key {error}") from None
    except (TypeError, AttributeError) as error:
        raise ValueError(f"`{field}` is malformed: {error}") from None


def for_template(messages: list[Message], template: str) -> list[Message]:
    """A developer's message joins the system's: many templates take only one, and few know both."""
    result: list[Message] = []
    last_role = None
    for message in messages:
        plain = _plain(message)
        role = plain["role"]
        # A template skips a role that it does not know, or builds a control token from it.
        if role not in _ROLES and not _compares_with(template, str(role)):
            raise ValueError(f"the role {quoted(str(role))} is none of {', '.join(_ROLES)}")
        if role in _INSTRUCTING and last_role in _INSTRUCTING and "developer" in (role, last_role):
            result[-1]["content"] += f"\n\n{plain['content']}"
        else:
            result.append(plain | {"role": "system"} if role == "developer" else plain)
        last_role = role
    return result


def _compares_with(template: str, role: str) -> bool:
    comparison = r"(?:[=!]=|\bin\s*[\[(][^\])]*?)\s*"
    return bool(re.search(rf"{comparison}['\"]{re.escape(role)}['\"]", template))


def _plain(message: Message) -> Message:
    for name in ("function_call", "audio"):
        if message.get(name):
            raise unsupported(name, "a message has text and `tool_calls`")
    content = message.get("content") or message.get("refusal") or ""
    plain = {"role": message["role"], "content": _text(content)}
    if message.get("tool_calls"):
        plain["tool_calls"] = [_with_parsed_arguments(call) for call in message["tool_calls"]]
    if "tool_call_id" in message:
        plain["tool_call_id"] = message["tool_call_id"]
    return plain | {name: message[name] for name in _KEPT_FIELDS if message.get(name)}


def _text(content: Any) -> str:
    if isinstance(content, str):
        return content
    for part in content:
        if part["type"] not in (*_TEXT_PARTS, "refusal"):
            raise ValueError(f"this model takes only text, not {quoted(str(part['type']))}")
    return " ".join(part["refusal" if part["type"] == "refusal" else "text"] for part in content)


def _with_parsed_arguments(call: dict[str, Any]) -> dict[str, Any]:
    """Templates take them as a mapping."""
    function = call.get("function") or call
    if isinstance(text := function["arguments"], str):
        function = function | {"arguments": read_json(text or "{}", "a tool call's `arguments`")}
    return call | {"function": function} if call.get("function") else function


def from_response_input(items: Any, instructions: str | None) -> list[Message]:
    """From the items of `/v1/responses` to the messages of `/v1/chat/completions`."""
    if isinstance(items, str) or all(_is_part(item) for item in items):
        items = [{"role": "user", "content": items}]
    messages: list[Message] = []
    if instructions:
        messages.append({"role": "developer", "content": instructions})
    reasoned = None  # the assistant's message that has only its reasoning so far
    for item in items:
        kind, last = item.get("type", "message"), messages[-1] if messages else {}
        if kind == "message" and item["role"] == "assistant" and last is reasoned:
            last["content"], reasoned = item.get("content"), None
        elif kind == "message":
            messages.append({"role": item["role"], "content": item.get("content")})
        elif kind == "reasoning":
            text = "".join(part["text"] for part in item.get("content") or ())
            messages.append(reasoned := {"role": "assistant", "reasoning_content": text})
        elif kind == "function_call":
            if last.get("role") != "assistant":
                messages.append(last := {"role": "assistant"})
            function = {"name": item["name"], "arguments": item["arguments"]}
            call = {"id": item["call_id"], "type": "function", "function": function}
            last.setdefault("tool_calls", []).append(call)
        elif kind == "function_call_output":
            output = {"role": "tool", "tool_call_id": item["call_id"], "content": item["output"]}
            messages.append(output)
        else:
            raise unsupported("input", f"an item has the type {quoted(kind)}")
    return messages


def _is_part(item: dict[str, Any]) -> bool:
    return item.get("type", "").startswith("input_") or item.get("type") in _TEXT_PARTS
