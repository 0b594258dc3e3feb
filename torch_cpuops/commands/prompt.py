"""The flags for a chat template's messages and variables."""

import argparse
import json
import sys
from typing import Any

from .._core.text import quoted
from ..text import Message, check_options, template_source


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
        if name not in template_source(tokenizer):
            print(f"note: this file's chat template does not use {name}", file=sys.stderr)
    return options
