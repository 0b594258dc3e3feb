"""Reads a prompt, or a chat's messages, from standard input.

Bytes that are not text become lone surrogates, so that only their own message is refused.
"""

import io
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from ..text import MOST_CHARACTERS

# A byte-order mark, or the high byte of a letter from Latin to Arabic.
_WIDE_START = re.compile(rb"\xff\xfe|\xfe\xff|.?[\x01-\x06]")


class _Narrow(io.RawIOBase):
    """Refuses UTF-16 and UTF-32, much of which is also valid UTF-8, before a line of it is used."""

    def __init__(self, source: Any) -> None:
        self._source, self._has_begun = source, False

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._source.read1(len(buffer))
        if b"\0" in data or (not self._has_begun and _WIDE_START.match(data)):
            raise ValueError(
                "standard input is not valid UTF-8 text, and may be UTF-16 or UTF-32: "
                "save it as UTF-8"
            )
        buffer[: len(data)], self._has_begun = data, True
        return len(data)


def utf8_input() -> io.TextIOWrapper:
    source = io.BufferedReader(_Narrow(sys.stdin.buffer))
    return io.TextIOWrapper(source, encoding="utf-8-sig", errors="surrogateescape")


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
    stream = utf8_input()
    while line := stream.readline(MOST_CHARACTERS + 1):
        yield line.removesuffix("\n")
        while len(line) > MOST_CHARACTERS and not line.endswith("\n"):
            line = stream.readline(MOST_CHARACTERS + 1)
