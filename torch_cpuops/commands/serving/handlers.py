"""transformers' request handlers, with the prompts, limits and settings of the other commands."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from transformers.cli.serving.chat_completion import ChatCompletionHandler
from transformers.cli.serving.completion import CompletionHandler
from transformers.cli.serving.model_manager import EngineClient, ModelManager
from transformers.cli.serving.response import ResponseHandler
from transformers.cli.serving.utils import BaseHandler, prompt_length

from ..._core.text import one_line
from ...text import Message, Prompt, from_messages, from_text, template_source
from . import settings
from .messages import for_template, from_response_input


@contextmanager
def _reading(field: str) -> Iterator[None]:
    """transformers does not check a request's shape. A ValueError is its way to a 400."""
    try:
        yield
    except KeyError as error:
        raise ValueError(f"`{field}` lacks the key {error}") from None
    except (TypeError, AttributeError) as error:
        raise ValueError(f"`{field}` is malformed: {one_line(str(error))}") from None


def _inputs(prompt: Prompt) -> dict[str, Any]:
    tokens = torch.tensor([prompt.tokens])
    return {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}


class _Handler(BaseHandler):
    prompt_field: str

    def __init__(
        self, manager: ModelManager, defaults: dict[str, Any], template_options: dict[str, Any]
    ) -> None:
        super().__init__(manager, manager.generation_state, template_options)
        engine = manager.get_engine(None)
        self._defaults, self._tokenizer = defaults, engine.processor
        self._context = engine.model_config.max_position_embeddings
        self._vocabulary_size = engine.model_config.vocab_size
        self._unused_fields = self._unused_fields - {"presence_penalty", "reasoning_effort"}

    def _validate_request(self, body: dict[str, Any]) -> None:
        super()._validate_request({k: v for k, v in body.items() if k not in settings.EXTRA_FIELDS})
        settings.check_supported(body)
        if not body.get(self.prompt_field):
            raise ValueError(f"`{self.prompt_field}` is missing or empty")
        for name in ("stream_options", "chat_template_kwargs"):
            if not isinstance(body.get(name) or {}, dict):
                raise ValueError(f"`{name}` must be an object")

    def render_messages(
        self, engine: EngineClient, messages: list[Message], body: dict[str, Any]
    ) -> dict[str, Any]:
        if not self._tokenizer.chat_template:
            raise ValueError("this model's file has no chat template: use /v1/completions")
        options = self._chat_template_kwargs(body)
        if body.get("reasoning_effort"):
            options["reasoning_effort"] = body["reasoning_effort"]
        if body.get("tools") and body.get("tool_choice") != "none":
            with _reading("tools"):
                options["tools"] = self._normalize_tools(body["tools"])
        with _reading(self.prompt_field):
            messages = for_template(messages, template_source(self._tokenizer))
        templates = self._tokenizer.chat_template
        has_calls = any("tool_calls" in message for message in messages)
        if has_calls and isinstance(templates, dict) and "tool_use" in templates:
            options.setdefault("tools", [])  # which chooses the template that can show them
        return _inputs(from_messages(messages, options, self._tokenizer, self._context))

    def _build_generation_kwargs(self, body: dict[str, Any], _: Any) -> dict[str, Any]:
        return settings.generation_arguments(body, self._defaults, self._vocabulary_size)

    def _log_request(  # type: ignore[override]
        self, _id: str, _engine: Any, inputs: Any, arguments: dict[str, Any], *_: Any
    ) -> None:
        """Ends the answer with the context. No other hook sees the prompt and the settings."""
        room = self._context - prompt_length(inputs)
        arguments["max_new_tokens"] = min(arguments["max_new_tokens"], room)


class Chat(_Handler, ChatCompletionHandler):
    prompt_field = "messages"


class Completions(_Handler, CompletionHandler):
    prompt_field = "prompt"

    async def run_in_thread(self, _tokenizer: Any, text: str, **_: Any) -> Any:  # type: ignore[override]
        """Its one use is to tokenize, which transformers does with no regard for the context."""
        encode = partial(from_text, text, self._tokenizer, self._context)
        return _inputs(await super().run_in_thread(encode))


class Responses(_Handler, ResponseHandler):
    prompt_field = "input"

    @staticmethod
    def _normalize_input(body: dict[str, Any]) -> list[Message]:
        with _reading("input"):
            return from_response_input(body)
