"""What a request allows its answer to be: text, JSON under a schema, or calls of its tools."""

from dataclasses import dataclass, field
from typing import Any

from .._core.text import quoted
from .fields import ConversationFields, unsupported
from .messages import reading

Schema = dict[str, Any]


@dataclass(frozen=True)
class Tool:
    parameters: Schema
    is_strict: bool


@dataclass(frozen=True)
class Form:
    schema: Schema | None = None  # of the text
    tools: dict[str, Tool] = field(default_factory=dict)  # that may be called
    must_call: bool = False
    is_single_call: bool = False
    field_name: str = ""  # that gave the schema
    forbids_tools: bool = False  # some that the prompt shows


def read_form(fields: ConversationFields, text_format: Any, format_name: str) -> Form:
    """Takes the nested objects of chat completions and the flat ones of responses alike."""
    with reading("tools"):
        tools = {each["function"]["name"]: _tool(each["function"]) for each in nested(fields.tools)}
    with reading("tool_choice"):
        names, mode, is_named = _choice(fields.tool_choice, list(tools))
        if unknown := [name for name in names if name not in tools]:
            raise ValueError(f"`tool_choice` names {quoted(unknown[0])}, which is not in `tools`")
    if mode not in ("none", "auto", "required"):
        raise unsupported("tool_choice", f"{quoted(mode)} is not none, auto or required")
    if mode == "required" and not names:
        raise ValueError("`tool_choice` requires a call, but there are no `tools`")
    with reading(format_name):
        schema = _schema(text_format, format_name)
    allowed = {name: tools[name] for name in names if mode != "none"}
    is_single_call = is_named or not fields.parallel_tool_calls
    forbids_tools = 0 < len(allowed) < len(tools)
    return Form(schema, allowed, mode == "required", is_single_call, format_name, forbids_tools)


def nested(tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """As templates take them."""
    for tool in tools:
        if (kind := tool.get("type", "function")) != "function":
            raise unsupported("tools", f"one has the type {quoted(kind)}, and not 'function'")
    flat = ({key: value for key, value in tool.items() if key != "type"} for tool in tools)
    return [
        tool if "function" in tool else {"type": "function", "function": function}
        for tool, function in zip(tools, flat, strict=True)
    ]


def _tool(function: dict[str, Any]) -> Tool:
    if not isinstance(function["name"], str):
        raise TypeError("a name must be a string")
    parameters = function.get("parameters") or {"additionalProperties": False}
    return Tool({"type": "object", **parameters}, bool(function.get("strict")))


def _choice(choice: Any, names: list[str]) -> tuple[list[str], str, bool]:
    """The tools that it allows, its mode, and whether it names one function."""
    if isinstance(choice, str):
        return names, choice, False
    if choice["type"] == "function":
        return [choice.get("function", choice)["name"]], "required", True
    if choice["type"] != "allowed_tools":
        raise unsupported("tool_choice", f"it has the type {quoted(choice['type'])}")
    allowed = choice.get("allowed_tools", choice)
    return [each["function"]["name"] for each in nested(allowed["tools"])], allowed["mode"], False


def _schema(text_format: Any, name: str) -> Schema | None:
    if text_format is None or (kind := text_format["type"]) == "text":
        return None
    if kind == "json_object":  # llama.cpp's server takes a schema here
        return {**(text_format.get("schema") or {"type": "object"})}
    if kind != "json_schema":
        raise unsupported(name, f"it has the type {quoted(kind)}")
    return {**text_format.get("json_schema", text_format)["schema"]}
