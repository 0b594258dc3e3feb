"""Holds an answer to its form, by a grammar for llguidance."""

import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal

import llguidance
import llguidance.hf

from .._core.text import quoted
from ..text import Marks
from .dialects import NOTES, Dialect, is_bare
from .fields import unsupported
from .forms import Form, Schema, Tool
from .schemas import MOST_BYTES, STACK_BYTES, check_limits

Reasoning = Literal["open", "optional", "none"]

# With free white space a model can go on for ever, and fewer tokens are known ahead.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_LIMITS = llguidance.LLParserLimits(verbose_errors=False)
_DEFINITIONS = ("$defs", "definitions")
_TAGGABLE = {*NOTES, *_DEFINITIONS, "$schema", "properties", "required", "additionalProperties"}
_COMBINERS = {"$ref", "allOf", "anyOf", "oneOf"}
_TEXT = "(?s:.*)"


class Matcher:
    """The engine's `Constraint`."""

    def __init__(self, matcher: llguidance.LLMatcher, field: str) -> None:
        self._matcher, self._field = matcher, field
        self._check()

    def copy(self) -> "Matcher":
        return Matcher(self._matcher.deep_copy(), self._field)

    def allowed(self) -> bytes:
        mask = self._matcher.compute_bitmask()
        self._check()
        return mask

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def is_finished(self) -> bool:
        return self._matcher.is_stopped()

    def forced(self) -> list[int]:
        return self._matcher.compute_ff_tokens()

    def _check(self) -> None:
        if self._matcher.is_error():
            cause = re.sub(r"^at \d+\(\d+\): ", "", self._matcher.get_error().partition("\n")[0])
            raise ValueError(f"the schema of {self._field} cannot be enforced: {cause}")


class Grammars:
    def __init__(
        self, tokenizer: Any, end_tokens: list[int], dialect: Dialect | None, marks: Marks
    ) -> None:
        self._tokenizer = llguidance.hf.from_tokenizer(tokenizer, eos_token=end_tokens)
        self._dialect, self._marks, self._thread = dialect, marks, _thread_with_deep_stack()
        # llguidance lets no text match these.
        self._special = {
            mark: token
            for mark, token in tokenizer.get_added_vocab().items()
            if self._tokenizer.is_special_token(token)
        }

    def matcher(self, form: Form, reasoning: Reasoning) -> Matcher | None:
        """None if any text will do."""
        if (form.must_call or form.forbids_tools) and not self._dialect:
            raise unsupported("tool_choice", "it does not know how this template writes a call")
        tools = form.tools if self._dialect else {}
        is_strict = any(tool.is_strict for tool in tools.values())
        if form.schema is None and not (form.must_call or form.forbids_tools or is_strict):
            return None
        names = [form.field_name] * (form.schema is not None) + ["tools"] * bool(tools)
        field = " or ".join(f"`{name}`" for name in names)
        check_limits([form.schema, *(tool.parameters for tool in tools.values())], field)
        grammar = _Grammar(self._special, self._dialect).of(form, reasoning, self._marks)
        return self._thread.submit(self._compile, grammar, field).result()

    def _compile(self, grammar: str, field: str) -> Matcher:
        matcher = llguidance.LLMatcher(self._tokenizer, grammar, log_level=0, limits=_LIMITS)
        result = Matcher(matcher, field)
        result.allowed()  # which shows some faults while they can still be a status
        return result


def _thread_with_deep_stack() -> ThreadPoolExecutor:
    usual, thread = threading.stack_size(STACK_BYTES), ThreadPoolExecutor(1)
    try:
        thread.submit(int)  # which starts it
    finally:
        threading.stack_size(usual)
    return thread


class _Grammar:
    """Writes one in llguidance's variant of Lark. Each method gives an expression."""

    def __init__(self, special: dict[str, int], dialect: Dialect | None) -> None:
        self._special, self._dialect = special, dialect
        self._rules: list[str] = []
        self._repeated = 0  # bytes of definitions

    def of(self, form: Form, reasoning: Reasoning, marks: Marks) -> str:
        answers = []
        if form.schema is not None and not form.must_call:
            answers.append(self._json(form.schema, is_strict=True))
        if form.tools and self._dialect:
            answers.append(self._calls(form, self._dialect))
        thought = rf"{self._text_until(marks.closing)} /\n{{1,2}}/?"
        whole = f"{self._mark(marks.opening)} {thought}"
        optional = f"({whole} | {self._mark(marks.skipping)})" if marks.skipping else f"({whole})?"
        first = {"open": thought, "optional": optional, "none": ""}
        start = f"start: {first[reasoning]} ({' | '.join(answers)})"
        # Text that is known ahead gets tokenized, and a spelled control token would become one.
        schemas = [form.schema, *(tool.parameters for tool in form.tools.values())]
        text = json.dumps(schemas, ensure_ascii=False)
        options = json.dumps({"no_forcing": any(mark in text for mark in self._special)})
        return "\n".join([f"%llguidance {options}", start, *self._rules])

    def _calls(self, form: Form, dialect: Dialect) -> str:
        call = self._rule(" | ".join(self._call(*each, dialect) for each in form.tools.items()))
        may_talk = form.schema is None and not form.must_call
        if not dialect.marks:
            return rf"{call} | /\s*[^{{\s]{_TEXT}/" if may_talk else call
        opening, closing = map(self._mark, dialect.marks)
        rest = rf'"\n" {call} "\n" {closing}'
        more = "" if form.is_single_call else rf'("\n" {opening} {rest})*'
        if may_talk:
            first = dialect.marks[0]
            return f"{self._text_until(first)} {rest} {more} | {self._text_without(first)}"
        return f"{opening} {rest} {more}"

    def _call(self, name: str, tool: Tool, dialect: Dialect) -> str:
        if not re.fullmatch(r'[^\s"<>\\]+', name):
            raise ValueError(f"a call cannot spell the name {quoted(name)} of `tools`")
        if dialect.arguments_key:
            # In JSON's own lexemes, since the lexer cannot go back to try a text's schema.
            lexemes = "{", '"name"', ": ", f'"{name}"', ", ", f'"{dialect.arguments_key}"', ": "
            head = " ".join(map(_literal, lexemes))
            return f'{head} {self._json(tool.parameters, tool.is_strict)} "}}"'
        root = tool.parameters
        if tool.is_strict and (other := root.keys() - _TAGGABLE):
            raise unsupported(
                "strict", f"this template's calls cannot hold to {quoted(min(other))}"
            )
        if root.keys() & _COMBINERS or {*root.get("required", ())} - {*root.get("properties", ())}:
            raise unsupported("tools", "this template's calls need each argument in `properties`")
        tags = [
            f"({self._tag(key, schema, tool)}){'' if key in root.get('required', ()) else '?'}"
            for key, schema in root.get("properties", {}).items()
        ]
        return " ".join([_literal(f"<function={name}>\n"), *tags, '"</function>"'])

    def _tag(self, key: str, schema: Any, tool: Tool) -> str:
        if not re.fullmatch(r"[^>\n]+", key):
            raise ValueError(f"a call cannot spell the parameter {quoted(key)} of `tools`")
        head = _literal(f"<parameter={key}>\n")
        if is_bare(schema) and "enum" not in schema:
            return rf'{head} {self._text_until("</parameter>")} "\n"'
        if is_bare(schema):
            value = f"({' | '.join(_literal(str(each)) for each in schema['enum'])})"
        else:
            own = schema if isinstance(schema, dict) else {"allOf": [schema]}
            if '"$ref"' in json.dumps(own):
                shared = {k: v for k, v in tool.parameters.items() if k in _DEFINITIONS}
                self._repeated += len(json.dumps(shared))
                if self._repeated > 16 * MOST_BYTES:
                    raise ValueError(
                        "the definitions in `tools` are too large for so many arguments"
                    )
                own = shared | own
            value = self._json(own, tool.is_strict)
        return rf'{head} {value} "\n" {self._mark("</parameter>")} "\n"'

    def _json(self, schema: Schema, is_strict: bool) -> str:
        """Unless it is strict, keywords that llguidance cannot enforce are passed over."""
        options = _LAYOUT | {"lenient": not is_strict, "coerce_one_of": not is_strict}
        return self._rule(f"%json {json.dumps(schema | {'x-guidance': options})}")

    def _text_until(self, mark: str) -> str:
        if (first := _parts(mark)[0]) in self._special:
            return f"{self._text_without(first)} {self._mark(mark)}"
        return self._rule(f"/{_TEXT}/ {_literal(mark)}", "[lazy]")

    def _text_without(self, mark: str) -> str:
        """The parser would take even a token's spelling for the mark."""
        name = f"TEXT_{len(self._rules)}"
        self._rules.append(f"{name}: /{_TEXT}/ & ~(/{_TEXT}/ {_literal(mark)} /{_TEXT}/)")
        return name

    def _mark(self, mark: str) -> str:
        special = self._special
        return " ".join(f"<[{special[x]}]>" if x in special else _literal(x) for x in _parts(mark))

    def _rule(self, body: str, options: str = "") -> str:
        name = f"rule_{len(self._rules)}"
        self._rules.append(f"{name}{options}: {body}")
        return name


def _parts(mark: str) -> list[str]:
    """What may each be a token: gpt-oss's marks have several, with words between."""
    return re.findall("<[^>]*>|[^<]+", mark)


def _literal(text: str) -> str:
    return json.dumps(text)
