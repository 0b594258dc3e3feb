"""From the command line's prompt and template flags to tokens."""

import argparse
import io
import itertools
import json
import sys
from typing import Any

from .._core.text import quoted
from .template import render

MOST_CHARACTERS = 1 << 23
_PIECE = 1 << 16  # characters; tokenizing takes some 300 bytes for each


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-p", "--prompt", default="-", metavar="TEXT", help="(standard input)")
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
    parser.add_argument("--raw", action="store_true", help="continue the prompt; no chat template")


def _option(argument: str) -> tuple[str, Any]:
    name, equals, value = argument.partition("=")
    if not (equals and name.isidentifier()):
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, got {quoted(argument)}")
    try:
        return name, json.loads(value)
    except ValueError:
        return name, value


def read(args: argparse.Namespace) -> str:
    prompt = _from_standard_input() if args.prompt == "-" else args.prompt
    if len(prompt) > MOST_CHARACTERS:
        raise ValueError(f"the prompt is longer than the limit of {MOST_CHARACTERS:,} characters")
    return prompt


def _from_standard_input() -> str:
    if sys.stdin is None:
        raise ValueError("standard input is closed: pass the prompt with -p")
    if sys.stdin.isatty():
        print("Type the prompt, and end it with Ctrl-D.", file=sys.stderr)
    try:
        text = io.TextIOWrapper(sys.stdin.buffer, encoding="utf-8-sig").read(MOST_CHARACTERS + 1)
    except UnicodeDecodeError:
        raise ValueError("standard input is not valid UTF-8: save the prompt as UTF-8") from None
    if not text.strip():
        raise ValueError("the prompt is empty: pass it with -p, or on standard input")
    return text if len(text) > MOST_CHARACTERS else text.rstrip("\n")


def encode(
    prompt: str, tokenizer: Any, context: int, args: argparse.Namespace
) -> tuple[list[int], bool]:
    """The tokens, and whether the template has opened a reasoning block at their end."""
    options = dict(args.template_option) | ({"enable_thinking": False} if args.no_thinking else {})
    chat = bool(tokenizer.chat_template) and not args.raw
    if not chat and (args.system is not None or options):
        reason = "--raw turns it off" if args.raw else "this file has none"
        flags = "--system, --no-thinking and --template-option"
        raise ValueError(f"{flags} need a chat template, and {reason}")
    if chat:
        system = [] if args.system is None else [{"role": "system", "content": args.system}]
        prompt = render(tokenizer, [*system, {"role": "user", "content": prompt}], options)
        for name in options:
            if name not in tokenizer.chat_template:
                print(f"note: this file's chat template does not use {name}", file=sys.stderr)
    try:
        prompt.encode()
    except UnicodeEncodeError:
        raise ValueError("the prompt is not valid UTF-8") from None
    if len(prompt) > _PIECE and _is_clearly_longer(prompt, tokenizer, context):
        raise ValueError(f"the prompt has more tokens than the model's context of {context}")
    tokens = tokenizer.encode(prompt, add_special_tokens=not chat)
    if len(tokens) >= context:
        raise ValueError(f"the prompt has {len(tokens)} tokens; the model's context is {context}")
    if not tokens:
        raise ValueError("the prompt is empty")
    return tokens, chat and prompt.rstrip().endswith("<think>")


def _is_clearly_longer(prompt: str, tokenizer: Any, context: int) -> bool:
    """Counts in pieces, allowing for the few tokens that each cut may add, and stops early."""
    pieces = (prompt[start : start + _PIECE] for start in range(0, len(prompt), _PIECE))
    counts = (len(tokenizer.encode(piece, add_special_tokens=False)) - 64 for piece in pieces)
    return any(total >= context for total in itertools.accumulate(counts))
