"""Opens a file so that errors name it and a change to it is noticed."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedIOBase
from typing import Any

from .._core.text import one_line

FilePath = str | os.PathLike[str]


@contextmanager
def naming(path: FilePath) -> Iterator[None]:
    """Puts `path` before any ValueError that does not name a file yet."""
    try:
        yield
    except ValueError as error:
        if hasattr(error, "filename"):
            raise
        named = ValueError(f"{one_line(os.fsdecode(path), limit=None)}: {error}")
        vars(named)["filename"] = path
        raise named from error


@contextmanager
def open_gguf(path: FilePath, first_seen: os.stat_result | None = None) -> Iterator[Any]:
    """Opens `path` for reading. It must stay as it is, or as it was when `first_seen`."""
    with naming(path):
        if not stat.S_ISREG(os.stat(path).st_mode):  # Opening a pipe would wait for ever.
            raise ValueError("not a GGUF file: it is a directory, a pipe or a device")
        with open(path, "rb") as stream:
            if first_seen is not None:
                _check_unchanged(stream, first_seen)
            opened = os.fstat(stream.fileno())
            try:
                yield stream
            except ValueError:
                _check_unchanged(stream, opened)  # That would be the cause.
                raise
            _check_unchanged(stream, opened)


def _check_unchanged(stream: BufferedIOBase, before: os.stat_result) -> None:
    now = os.fstat(stream.fileno())
    fields = ["st_ino", "st_size", "st_mtime_ns"]
    # Replacing or deleting an open file moves its ctime, but leaves its bytes alone.
    if now.st_nlink == before.st_nlink:
        fields.append("st_ctime_ns")  # A copy may restore the other time.
    if any(getattr(now, field) != getattr(before, field) for field in fields):
        raise ValueError("the file changed while it was being read; load it again")
