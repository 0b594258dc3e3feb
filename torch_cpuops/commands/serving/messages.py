"""From OpenAI's messages to a template's, with nothing dropped."""

import re
from typing import Any

from transformers.cli.serving.response import ResponseHandler
from transformers.cli.serving.utils import BaseHandler, Modality

from ..._core.text import quoted
from ...text import Message

_TEXT_PARTS = ("text", "input_text", "output_text")
_INSTRUCTING = ("system", "developer")
_ROLES = (*_INSTRUCTING, "user", "assistant", "tool")
_KEPT_FIELDS = ("name", "reasoning_content", "reasoning", "thinking")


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
    """transformers would drop an image, the reasoning, or the text beside a tool call."""
    if message.get("refusal") and not message.get("content"):
        message = message | {"content": message["refusal"]}
    content = message.get("content")
    for part in content if isinstance(content, list) else ():
        if part["type"] not in _TEXT_PARTS:
            raise ValueError(f"this model takes only text, not {quoted(str(part['type']))}")
    if message.get("function_call"):
        raise ValueError("this server does not support `function_call`: use `tool_calls`")
    calls, text = BaseHandler.get_processor_inputs_from_messages(
        [message, message | {"tool_calls": None}], Modality.LLM
    )
    return calls | text | {name: message[name] for name in _KEPT_FIELDS if message.get(name)}


def from_response_input(body: dict[str, Any]) -> list[Message]:
    """transformers would write the instructions over a system message."""
    items = body["input"]
    if isinstance(items, list):
        items = [each for pair in map(_with_speaker, [{}, *items], items) for each in pair]
    messages = ResponseHandler._normalize_input({"input": items})
    if instructions := body.get("instructions"):
        messages.insert(0, {"role": "developer", "content": instructions})
    return messages


def _with_speaker(before: Message, item: Message) -> list[Message]:
    """transformers keeps reasoning only where a message follows it."""
    if (before.get("type"), item.get("type")) == ("reasoning", "function_call"):
        return [{"role": "assistant", "content": ""}, item]
    return [item]
