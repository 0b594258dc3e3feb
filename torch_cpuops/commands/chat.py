"""Chat with a model in the terminal."""

import argparse
import sys

from .._core import interrupts
from ..text import Message, as_message, check_size, from_messages, reasoning_marks
from . import flags, lines
from . import prompt as prompts
from .answer import AnswerPrinter
from .source import Source

_CLEAR = "/clear"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    prompts.add_arguments(parser, has_system=True)
    flags.add_arguments(parser, keeps_prefixes=True)


def run(args: argparse.Namespace) -> None:
    if sys.stdin is None:
        raise ValueError("standard input is closed, so there is nothing to answer")
    flags.apply(args)
    source = Source(args)
    context, tokenizer = source.text.context_length, source.tokenizer()
    if not tokenizer.chat_template:
        raise ValueError(f"{args.model} has no chat template: use `generate` to continue a text")
    options, history = prompts.template_options(args, tokenizer), prompts.first_messages(args)
    # A bad template or system message would refuse every turn, so it is found before the load.
    from_messages([*history, {"role": "user", "content": "?"}], options, tokenizer, context)
    printer = AnswerPrinter(source, tokenizer, args)

    def take_turn(text: str) -> list[Message]:
        """What the turn adds to the history."""
        message = {"role": "user", "content": text}
        try:
            check_size(text)
            prompt = from_messages([*history, message], options, tokenizer, context)
        except ValueError as error:
            _say(f"the message was left out: {error}. {_CLEAR} starts a new conversation")
            return []
        return [message, as_message(printer.answer(prompt), reasoning_marks(tokenizer))]

    if sys.stdin.isatty():
        _say(f"Ctrl-C stops an answer, {_CLEAR} starts a new conversation, and Ctrl-D leaves.")
    with interrupts.raising():
        for line in lines.typed() if sys.stdin.isatty() else lines.piped():
            try:
                if line.strip() == _CLEAR:
                    history = prompts.first_messages(args)
                elif line.strip():
                    history += take_turn(line)
            except KeyboardInterrupt:
                _say("\nstopped before the answer began, so the message was left out")


def _say(line: str) -> None:
    print(line, file=sys.stderr)
