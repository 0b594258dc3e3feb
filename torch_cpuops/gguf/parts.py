"""Finds the parts of a split file, and checks that they belong together. Most files have one."""

import os
from dataclasses import dataclass

from .._core.text import quoted
from .files import FilePath, naming, open_gguf
from .header import MAX_TENSORS, Header, read_header
from .hub import is_on_hub, resolve
from .metadata import Metadata

MAX_PARTS = 512  # All are open at once.

_COUNT, _INDEX, _TENSORS = "split.count", "split.no", "split.tensors.count"


@dataclass(frozen=True)
class Part:
    path: FilePath
    header: Header
    first_seen: os.stat_result | None = None


def read_parts(model: FilePath) -> list[Part]:
    """`model` is the only part or the first, as a path or on the Hugging Face Hub."""
    first = _read_part(resolve(model))
    with naming(first.path):
        count = count_parts(first.header.metadata)
        if count == 1:
            return [first]
        location = os.fsdecode(model if is_on_hub(model) else first.path)
        if not location.endswith(_suffix(0, count)):
            raise ValueError(
                f"this is one part of a file split in {count} (key '{_COUNT}'), "
                f"but its name does not end in '{_suffix(0, count)}', so the others cannot be found"
            )
        stem = location.removesuffix(_suffix(0, count))
        parts = [first]
        for index in range(1, count):
            path = stem + _suffix(index, count)
            if is_on_hub(model):
                path = os.fsdecode(resolve(path))
                if os.path.dirname(path) != os.path.dirname(first.path):  # a folder to a commit
                    raise ValueError("its parts come from different revisions; load it again")
            elif not os.path.exists(path):
                name = quoted(os.path.basename(path))
                raise ValueError(f"part {index + 1} of this file's {count} is missing: {name}")
            parts.append(_read_part(path))
        _check_belong_together(parts)
    return parts


def count_parts(metadata: Metadata) -> int:
    """Raises unless this is the first part, which alone has the model's metadata."""
    count = max(metadata.integer(_COUNT, 0, MAX_PARTS, default=1), 1)
    if count > 1 and (index := metadata.integer(_INDEX, 0, count - 1, default=0)):
        raise ValueError(
            f"this is part {index + 1} of a file split in {count} (key '{_INDEX}'): "
            f"give the first, whose name ends in '{_suffix(0, count)}'"
        )
    return count


def _suffix(index: int, count: int) -> str:
    return f"-{index + 1:05}-of-{count:05}.gguf"


def _read_part(path: FilePath) -> Part:
    with open_gguf(path) as stream:
        return Part(path, read_header(stream), os.fstat(stream.fileno()))


def _check_belong_together(parts: list[Part]) -> None:
    total = parts[0].header.metadata.integer(_TENSORS, 0, MAX_TENSORS)
    names: set[str] = set()
    for index, part in enumerate(parts):
        with naming(part.path):
            for key, expected in ((_INDEX, index), (_COUNT, len(parts)), (_TENSORS, total)):
                if (found := part.header.metadata.get(key)) != expected:
                    raise ValueError(
                        f"key '{key}' is {quoted(found)}; expected {expected}, "
                        f"so this is not part {index + 1} of the same file"
                    )
            for entry in part.header.entries:
                if entry.name in names:
                    raise ValueError(f"tensor {quoted(entry.name)} is in an earlier part too")
                names.add(entry.name)
    if len(names) != total:
        raise ValueError(f"key '{_TENSORS}' is {total}, but the parts hold {len(names)} tensors")
