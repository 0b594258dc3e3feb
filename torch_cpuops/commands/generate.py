"""Stream a model's answer to a prompt."""

import argparse
import sys
from typing import Any

from .._core import interrupts
from ..text import MOST_CHARACTERS, Prompt, TemplateError, check_size, from_messages, from_text
from . import flags, lines
from . import prompt as prompts
from .answer import AnswerPrinter
from .source import Source


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-p", "--prompt", default="-", metavar="TEXT", help="(standard input)")
    parser.add_argument("--raw", action="store_true", help="continue the prompt; no chat template")
    prompts.add_arguments(parser, has_system=True)
    flags.add_arguments(parser, keeps_prefixes=False)


def run(args: argparse.Namespace) -> None:
    flags.apply(args)
    source = Source(args)
    context, tokenizer = source.text.context_length, source.tokenizer()
    text = _from_standard_input() if args.prompt == "-" else args.prompt
    prompt = _encode(text, tokenizer, context, args)
    printer = AnswerPrinter(source, tokenizer, args)
    with interrupts.raising():
        printer.answer(prompt)


def _from_standard_input() -> str:
    if sys.stdin is None:
        raise ValueError("standard input is closed: pass the prompt with -p")
    if sys.stdin.isatty():
        print("Type the prompt, and end it with Ctrl-D.", file=sys.stderr)
    most = MOST_CHARACTERS
    text = lines.utf8_input().read(most + 1)
    if not text.strip():
        raise ValueError("the prompt is empty: pass it with -p, or on standard input")
    return text if len(text) > most else text.rstrip("\n")


def _encode(text: str, tokenizer: Any, context: int, args: argparse.Namespace) -> Prompt:
    check_size(text)
    if tokenizer.chat_template and not args.raw:
        messages = [*prompts.first_messages(args), {"role": "user", "content": text}]
        options = prompts.template_options(args, tokenizer)
        try:
            return from_messages(messages, options, tokenizer, context)
        except TemplateError as error:
            raise ValueError(f"{error} (--raw skips it)") from None
    if args.system is not None or args.no_thinking or args.template_option:
        reason = "--raw turns it off" if args.raw else "this model has none"
        names = "--system, --no-thinking and --template-option"
        raise ValueError(f"{names} need a chat template, and {reason}")
    return from_text(text, tokenizer, context)
