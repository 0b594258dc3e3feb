"""Reads a chat's messages from standard input.

Bytes that are not text become lone surrogates, so that only their own message is refused.
"""

import io
import sys
from collections.abc import Iterator
from contextlib import suppress

from .prompt import MOST_CHARACTERS


def typed() -> Iterator[str]:
    """With line editing, until Ctrl-D. Ctrl-C drops the line."""
    with suppress(ImportError):  # Python can be built without it.
        import readline

        if "libedit" not in (readline.__doc__ or ""):
            readline.parse_and_bind("set enable-bracketed-paste on")  # a paste is one message
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")
    while True:
        try:
            if not sys.stdout.isatty():  # `input` would write its prompt among the answers
                print("> ", end="", file=sys.stderr, flush=True)
            yield input("> " if sys.stdout.isatty() else "")
        except KeyboardInterrupt:
            print(file=sys.stderr)
        except EOFError:
            print(file=sys.stderr)
            return


def piped() -> Iterator[str]:
    """Of a line past the limit, only enough is kept to show that it is."""
    stream = io.TextIOWrapper(sys.stdin.buffer, encoding="utf-8-sig", errors="surrogateescape")
    while line := stream.readline(MOST_CHARACTERS + 1):
        yield line.removesuffix("\n")
        while len(line) > MOST_CHARACTERS and not line.endswith("\n"):
            line = stream.readline(MOST_CHARACTERS + 1)
