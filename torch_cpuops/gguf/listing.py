"""A file's metadata and tensors as lines of printable text."""

from collections import Counter
from collections.abc import Sequence
from typing import BinaryIO

from .._core.text import one_line
from .files import FilePath, open_gguf
from .header import read_header
from .hub import resolve
from .layout import StoredTensor, locate_tensors

_ARRAY_PREVIEW = 6
_STRING_PREVIEW = 80
_WIDEST_COLUMN = 60


def list_file(path: FilePath, *, full: bool = False) -> list[str]:
    with open_gguf(resolve(path)) as stream:
        return list_contents(stream, full=full)


def list_contents(stream: BinaryIO, *, full: bool = False) -> list[str]:
    """Works for any architecture and tensor type. Long values are shortened unless `full`."""
    header = read_header(stream)
    tensors = list(locate_tensors(header).values())
    keys = [(one_line(key, None), _show(value, full)) for key, value in header.metadata.items()]
    rows = [
        (one_line(tensor.name, None), tensor.type_name, _shape(tensor), f"{tensor.nbytes:,} bytes")
        for tensor in tensors
    ]
    type_counts = Counter(tensor.type_name for tensor in tensors).most_common()
    return [
        f"GGUF version {header.version}, {header.file_size:,} bytes",
        "",
        f"{len(keys)} keys",
        *_table(keys),
        "",
        ", ".join([f"{len(rows)} tensors", *(f"{count} {name}" for name, count in type_counts)]),
        *_table(rows),
    ]


def _shape(tensor: StoredTensor) -> str:
    return " x ".join(map(str, tensor.shape))


def _show(value: object, full: bool) -> str:
    if isinstance(value, list):
        shown = [_show(item, full) for item in (value if full else value[:_ARRAY_PREVIEW])]
        rest = [f"... {len(value):,} in all"] if len(shown) < len(value) else []
        return f"[{', '.join(shown + rest)}]"
    if isinstance(value, str):
        return f'"{one_line(value, None if full else _STRING_PREVIEW)}"'
    return f"{value:.7g}" if isinstance(value, float) else str(value)


def _table(rows: Sequence[tuple[str, ...]]) -> list[str]:
    widths = [min(max(map(len, column)), _WIDEST_COLUMN) for column in zip(*rows, strict=True)]
    return ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
