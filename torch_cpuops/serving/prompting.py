"""All that a request needs of the tokenizer and the chat template. Any thread may call it."""

import threading
from typing import Any, NamedTuple

from ..text import (
    Message,
    Prompt,
    Renderer,
    from_rendered,
    from_text,
    from_tokens,
    reasoning_marks,
    template_source,
)
from .dialects import dialect_of
from .fields import ConversationFields
from .forms import nested
from .grammar import Reasoning
from .messages import for_template, reading
from .vocabulary import Vocabulary


class Turn(NamedTuple):
    prompt: list[int]
    reasoning: Reasoning  # at the start of the answer


class Prompter:
    """It forks the template's process, so it is best made before the model is loaded."""

    def __init__(self, tokenizer: Any, context: int, template_options: dict[str, Any]) -> None:
        self.tokenizer, self.context, self._options = tokenizer, context, template_options
        self._template = template_source(tokenizer)
        self._renderer = Renderer(tokenizer) if self._template else None
        self.dialect, self.marks = dialect_of(self._template), reasoning_marks(tokenizer)
        self.vocabulary = Vocabulary(tokenizer, self.dialect.marks if self.dialect else ())
        self._rendering = threading.Lock()
        self._tokenizing = threading.Lock()  # Each call sets the tokenizer's options.

    def raw(self, prompt: str | list[int]) -> Prompt:
        if isinstance(prompt, list):
            return from_tokens(prompt, self.context)
        with self._tokenizing:
            return from_text(prompt, self.tokenizer, self.context)

    def turn(
        self, messages: list[Message], name: str, fields: ConversationFields, effort: str | None
    ) -> Turn:
        if self._renderer is None:
            raise ValueError("this model's file has no chat template: use /v1/completions")
        with reading(name):
            messages = for_template(messages, self._template)
        options = self._options | fields.chat_template_kwargs
        if effort:
            options["reasoning_effort"] = effort
        if fields.tools and fields.tool_choice != "none":
            options["tools"] = nested(fields.tools)
        templates = self.tokenizer.chat_template
        has_calls = any("tool_calls" in message for message in messages)
        if has_calls and isinstance(templates, dict) and "tool_use" in templates:
            options.setdefault("tools", [])  # which chooses the template that can show them
        with self._rendering:
            pieces = self._renderer.render(messages, options)
        with self._tokenizing:
            prompt = from_rendered(pieces, self.tokenizer, self.context)
        if prompt.opens_reasoning:
            return Turn(prompt.tokens, "open")
        opening, closing, _ = self.marks
        is_closed = "".join(pieces[-3:]).rstrip().endswith(closing)
        may_reason = not is_closed and (opening in self._template or closing in self._template)
        return Turn(prompt.tokens, "optional" if may_reason else "none")

    def close(self) -> None:
        if self._renderer:
            self._renderer.close()
