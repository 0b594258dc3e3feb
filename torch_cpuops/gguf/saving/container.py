"""Lays out a file, and puts it in the place of an earlier one only once it is whole."""

import glob
import os
import secrets
import shutil
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

from ..._core.text import quoted
from ..header import ARRAY, DEFAULT_ALIGNMENT, SCALAR_CODES, STRING, TensorEntry, round_up
from ..keys import Shapes

_VERSION = 3
_VALUE_TYPES = {code: type_id for type_id, code in SCALAR_CODES.items()}

Encoded = tuple[int, Iterable[Tensor]]  # a tensor's type, and its data in pieces


def write_file(
    stream: BinaryIO, metadata: Mapping[str, Any], shapes: Shapes, encode: Callable[[str], Encoded]
) -> None:
    """A tensor's type may depend on its values, so the header, of a fixed size, is written last."""
    stream.seek(start := len(draft_header(metadata, shapes)))
    entries = []
    for name, shape in shapes.items():
        try:
            type_id, pieces = encode(name)
            entries.append(TensorEntry(name, shape, type_id, stream.tell() - start))
            for piece in pieces:
                stream.write(piece.cpu().flatten().contiguous().view(torch.uint8).numpy().data)
        except ValueError as error:
            raise ValueError(f"tensor {quoted(name)}: {error}") from error
        stream.write(bytes(-stream.tell() % DEFAULT_ALIGNMENT))
    stream.seek(0)
    stream.write(_header(metadata, entries))


def draft_header(metadata: Mapping[str, Any], shapes: Shapes) -> bytes:
    return _header(metadata, [TensorEntry(name, shape, 0, 0) for name, shape in shapes.items()])


def _header(metadata: Mapping[str, Any], entries: Sequence[TensorEntry]) -> bytes:
    header = bytearray(b"GGUF" + struct.pack("<IQQ", _VERSION, len(entries), len(metadata)))
    for key, value in metadata.items():
        try:
            header += _string(key) + _value(value)
        except (struct.error, OverflowError, UnicodeError, KeyError):
            raise ValueError(f"key {quoted(key)} cannot hold {quoted(value)}") from None
    for entry in entries:
        fields = len(entry.shape), *entry.shape[::-1], entry.type_id, entry.start
        header += _string(entry.name) + struct.pack(f"<I{len(entry.shape)}QIQ", *fields)
    return bytes(header).ljust(round_up(len(header), DEFAULT_ALIGNMENT), b"\0")


def _value(value: Any) -> bytes:
    """llama.cpp insists on unsigned counts, and on signed arrays."""
    is_array = isinstance(value, list | tuple)
    values = value if is_array else [value]
    if not values or isinstance(values[0], str):
        type_id, data = STRING, b"".join(map(_string, values))
    else:
        code = {bool: "?", float: "f", int: "i" if is_array else "I"}[type(values[0])]
        type_id, data = _VALUE_TYPES[code], struct.pack(f"<{len(values)}{code}", *values)
    if is_array:
        return struct.pack("<IIQ", ARRAY, type_id, len(values)) + data
    return struct.pack("<I", type_id) + data


def _string(text: str) -> bytes:
    data = text.encode()
    return struct.pack("<Q", len(data)) + data


def check_destination(path: Path) -> None:
    if path.exists() and not path.is_file():
        raise ValueError("it is a directory, a pipe or a device")


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """The old file is never written to, so whoever has it open or mapped keeps its bytes."""
    path.parent.mkdir(parents=True, exist_ok=True)
    prefix = f".{path.name}.saving-"
    for abandoned in path.parent.glob(glob.escape(prefix) + "*"):  # by a killed process
        with suppress(OSError):
            abandoned.unlink()
    staged = path.with_name(prefix + secrets.token_hex(4))
    try:
        with open(staged, "xb") as stream:
            if path.exists():
                shutil.copymode(path, staged)
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        staged.replace(path)
    finally:
        staged.unlink(missing_ok=True)
