"""From text, or messages and the template's flags, to tokens that fit the model's context."""

import argparse
import itertools
import json
import sys
from typing import Any, NamedTuple

from .._core.text import quoted
from .template import Message, check_options, render

MOST_CHARACTERS = 1 << 23
_PIECE = 1 << 16  # characters; tokenizing takes some 300 bytes for each


class Prompt(NamedTuple):
    tokens: list[int]
    opens_reasoning: bool = False  # the template has written the answer's `<think>`


def add_arguments(parser: argparse.ArgumentParser, *, has_system: bool) -> None:
    if has_system:
        parser.add_argument("--system", metavar="TEXT", help="a system message")
    parser.add_argument("--no-thinking", action="store_true", help="ask for no reasoning block")
    parser.add_argument(
        "--template-option",
        action="append",
        default=[],
        type=_option,
        metavar="NAME=VALUE",
        help="a variable for the chat template, such as reasoning_effort=low; may be repeated",
    )


def _option(argument: str) -> tuple[str, Any]:
    name, equals, value = argument.partition("=")
    if not (equals and name.isidentifier()):
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, got {quoted(argument)}")
    try:
        return name, json.loads(value)
    except ValueError:
        return name, value


def first_messages(args: argparse.Namespace) -> list[Message]:
    return [] if args.system is None else [{"role": "system", "content": args.system}]


def template_options(args: argparse.Namespace, tokenizer: Any) -> dict[str, Any]:
    """The variables that the flags set. One that the template never names gets a note."""
    options = dict(args.template_option) | ({"enable_thinking": False} if args.no_thinking else {})
    check_options(tokenizer, options)
    for name in options:
        if name not in (tokenizer.chat_template or ""):
            print(f"note: this file's chat template does not use {name}", file=sys.stderr)
    return options


def check_size(text: str) -> None:
    if len(text) > MOST_CHARACTERS:
        raise ValueError(f"the prompt is longer than the limit of {MOST_CHARACTERS:,} characters")


def from_text(text: str, tokenizer: Any, context: int) -> Prompt:
    return Prompt(_tokenize(text, tokenizer, context, add_special_tokens=True))


def from_messages(
    messages: list[Message], options: dict[str, Any], tokenizer: Any, context: int
) -> Prompt:
    text = render(tokenizer, messages, options)
    tokens = _tokenize(text, tokenizer, context, add_special_tokens=False)
    return Prompt(tokens, text.rstrip().endswith("<think>"))


def _tokenize(text: str, tokenizer: Any, context: int, add_special_tokens: bool) -> list[int]:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError("the prompt is not valid UTF-8") from None
    if len(text) > _PIECE and _is_clearly_longer(text, tokenizer, context):
        raise ValueError(f"the prompt has more tokens than the model's context of {context}")
    tokens = tokenizer.encode(text, add_special_tokens=add_special_tokens)
    if len(tokens) >= context:
        raise ValueError(f"the prompt has {len(tokens)} tokens; the model's context is {context}")
    if not tokens:
        raise ValueError("the prompt is empty")
    return tokens


def _is_clearly_longer(prompt: str, tokenizer: Any, context: int) -> bool:
    """Counts in pieces, allowing for the few tokens that each cut may add, and stops early."""
    pieces = (prompt[start : start + _PIECE] for start in range(0, len(prompt), _PIECE))
    counts = (len(tokenizer.encode(piece, add_special_tokens=False)) - 64 for piece in pieces)
    return any(total >= context for total in itertools.accumulate(counts))
