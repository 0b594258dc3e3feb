"""Parses a GGUF header: the metadata and the table of tensors. Nothing in it is trusted."""

import os
import struct
from dataclasses import dataclass
from typing import Any, BinaryIO

from .._core.text import quoted
from .metadata import Metadata

# A 27B model has a header of about 11 MiB, with 50 keys, 900 tensors and
# 800,000 array elements.
MAX_HEADER_BYTES = 128 << 20
MAX_KEYS = 1 << 16
MAX_TENSORS = 1 << 16
MAX_ARRAY_ELEMENTS = 1 << 22  # over all arrays
MAX_NAME_BYTES = 1 << 10
MAX_STRING_BYTES = 32 << 20
MAX_DIMENSIONS = 4
MAX_ALIGNMENT = 1 << 21
DEFAULT_ALIGNMENT = 32

_VERSIONS = (2, 3)
STRING, ARRAY = 8, 9
SCALAR_CODES = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}
_LFS_POINTER = b"version https://git-lfs"


@dataclass(frozen=True)
class TensorEntry:
    name: str
    shape: tuple[int, ...]  # in torch's order, the reverse of the file's
    type_id: int
    start: int  # from the beginning of the file


@dataclass(frozen=True)
class Header:
    version: int
    metadata: Metadata
    entries: list[TensorEntry]
    alignment: int
    file_size: int


def read_header(stream: BinaryIO) -> Header:
    file_size = stream.seek(0, os.SEEK_END)
    _check_magic(stream)
    cursor = _Cursor(stream, file_size)
    version = _read_version(cursor)
    tensor_count = cursor.count("the tensor count", MAX_TENSORS, bytes_each=24)
    key_count = cursor.count("the key count", MAX_KEYS, bytes_each=13)
    metadata = _read_metadata(cursor, key_count)
    alignment = metadata.integer("general.alignment", 1, MAX_ALIGNMENT, DEFAULT_ALIGNMENT)
    if alignment & (alignment - 1):
        raise ValueError(f"key 'general.alignment' is {alignment}; expected a power of two")
    entries = _read_entries(cursor, tensor_count, alignment)
    return Header(version, metadata, entries, alignment, file_size)


def round_up(size: int, alignment: int) -> int:
    return -(-size // alignment) * alignment


class _Cursor:
    """Reads fields in order, checking each length before it is used. `subject` is for errors."""

    def __init__(self, stream: BinaryIO, file_size: int) -> None:
        self._stream = stream
        self._file_size = file_size
        self._elements_left = MAX_ARRAY_ELEMENTS
        self.position = stream.tell()
        self.subject = "the header"

    def scalar(self, code: str) -> Any:
        return self.scalars(code, 1)[0]

    def scalars(self, code: str, count: int) -> tuple[Any, ...]:
        layout = f"<{count}{code}"
        return struct.unpack(layout, self._take(struct.calcsize(layout)))

    def count(self, what: str, limit: int, bytes_each: int) -> int:
        count = int.from_bytes(self._take(8), "little")
        if count > limit:
            raise ValueError(f"{what} in {self.subject} is {count}, over the limit of {limit}")
        self._require(count * bytes_each)
        return count

    def string(self, limit: int = MAX_STRING_BYTES) -> str:
        try:
            return self._take(self.count("a string's length", limit, bytes_each=1)).decode()
        except UnicodeDecodeError:
            raise ValueError(f"a string in {self.subject} is not valid UTF-8") from None

    def value(self) -> Any:
        type_id = self.scalar("I")
        if type_id == ARRAY:
            return self._array()
        return self.string() if type_id == STRING else self.scalar(self._code(type_id))

    def _array(self) -> list[Any]:
        type_id = self.scalar("I")
        if type_id == ARRAY:
            raise ValueError(f"{self.subject} is an array of arrays, which is not supported")
        code = "Q" if type_id == STRING else self._code(type_id)
        count = self.count("the array length", self._elements_left, struct.calcsize(code))
        self._elements_left -= count
        if type_id == STRING:
            return [self.string() for _ in range(count)]
        return list(self.scalars(code, count))

    def _code(self, type_id: int) -> str:
        if type_id not in SCALAR_CODES:
            raise ValueError(f"{self.subject} has the unknown value type {type_id}")
        return SCALAR_CODES[type_id]

    def _require(self, size: int) -> None:
        if self.position + size > self._file_size:
            raise ValueError(
                f"the file is cut off in {self.subject}: it has {self._file_size} bytes "
                f"and needs at least {self.position + size}"
            )
        if self.position + size > MAX_HEADER_BYTES:
            raise ValueError(
                f"{self.subject} takes the header over the limit of {MAX_HEADER_BYTES} bytes"
            )

    def _take(self, size: int) -> bytes:
        self._require(size)
        data = self._stream.read(size)
        if len(data) != size:
            raise ValueError(f"the file was cut off while {self.subject} was being read")
        self.position += size
        return data


def _check_magic(stream: BinaryIO) -> None:
    stream.seek(0)
    start = stream.read(len(_LFS_POINTER))
    if start == _LFS_POINTER:
        raise ValueError("this is a Git LFS pointer, not the model: run `git lfs pull`")
    if not start:
        raise ValueError("not a GGUF file: it is empty")
    if not start.startswith(b"GGUF"):
        raise ValueError(f"not a GGUF file: it starts with {start[:8]!r}")
    stream.seek(4)


def _read_version(cursor: _Cursor) -> int:
    version = cursor.scalar("I")
    if version and not version & 0xFFFF:
        raise ValueError("the file is big-endian; only little-endian GGUF is supported")
    if version not in _VERSIONS:
        raise ValueError(f"GGUF version {version} is not supported; expected 2 or 3")
    return version


def _read_metadata(cursor: _Cursor, count: int) -> Metadata:
    metadata = Metadata()
    for index in range(count):
        cursor.subject = f"the name of key {index}"
        key = cursor.string(MAX_NAME_BYTES)
        cursor.subject = f"key {quoted(key)}"
        if key in metadata:
            raise ValueError(f"{cursor.subject} appears twice")
        metadata[key] = cursor.value()
    return metadata


def _read_entries(cursor: _Cursor, count: int, alignment: int) -> list[TensorEntry]:
    fields: dict[str, tuple[tuple[int, ...], int, int]] = {}
    for index in range(count):
        cursor.subject = f"the name of tensor {index}"
        name = cursor.string(MAX_NAME_BYTES)
        cursor.subject = subject = f"tensor {quoted(name)}"
        if name in fields:
            raise ValueError(f"{subject} appears twice")
        dimensions = cursor.scalar("I")
        if not 1 <= dimensions <= MAX_DIMENSIONS:
            raise ValueError(
                f"{subject} has {dimensions} dimensions; expected 1 to {MAX_DIMENSIONS}"
            )
        shape = cursor.scalars("Q", dimensions)[::-1]
        type_id, offset = cursor.scalar("I"), cursor.scalar("Q")
        if offset % alignment:
            raise ValueError(f"{subject} is at offset {offset}, not a multiple of {alignment}")
        fields[name] = shape, type_id, offset
    data_start = round_up(cursor.position, alignment)
    return [
        TensorEntry(name, shape, type_id, data_start + offset)
        for name, (shape, type_id, offset) in fields.items()
    ]
