"""Refuses a model whose weights alone would not fit in memory."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import torch

from .._core.cgroups import groups
from ..packed import describe
from .layout import StoredTensor
from .reader import readable_type

# By cgroup version: its limit, and the field of memory.stat that counts what cannot be reclaimed.
_CGROUP_NAMES = {1: ("memory.limit_in_bytes", "total_rss"), 2: ("memory.max", "anon")}


def check_fits(
    tensors: dict[str, StoredTensor], packed_names: set[str], dtype: torch.dtype
) -> None:
    """`tensors` is by parameter name."""
    check_available(
        sum(_held_bytes(tensor, name in packed_names, dtype) for name, tensor in tensors.items())
    )


def check_available(needed: float) -> None:
    if needed > (available := available_bytes()):
        raise ValueError(
            f"the model needs {needed / 1e6:,.1f} MB of memory, and {available / 1e6:,.1f} MB is "
            "available: to try anyway, pass check_memory=False, or --no-memory-check to the command"
        )


def available_bytes(root: Path = Path("/")) -> float:
    """Errs high: the page cache and all free swap count. Infinite where Linux does not say."""
    try:
        meminfo = (root / "proc/meminfo").read_text()
        memory, swap = (1024 * _field(meminfo, name) for name in ("MemAvailable:", "SwapFree:"))
    except (OSError, IndexError):
        return math.inf
    return min([memory, *_room_in_cgroups(root)]) + swap


def _held_bytes(tensor: StoredTensor, is_packed: bool, dtype: torch.dtype) -> int:
    count, format = math.prod(tensor.shape), readable_type(tensor).format
    if is_packed and format:
        return count // describe(format).block_weights * describe(format).block_bytes
    return count * dtype.itemsize


def _room_in_cgroups(root: Path) -> Iterator[int]:
    """What is left under the limit of this process's group, and of each one above it."""
    for version, group in groups("memory", root):
        limit_file, used_field = _CGROUP_NAMES[version]
        with suppress(OSError, IndexError, ValueError):  # No limit reads "max".
            used = _field((group / "memory.stat").read_text(), used_field)
            yield max(int((group / limit_file).read_text()) - used, 0)


def _field(text: str, name: str) -> int:
    return int(re.findall(rf"^{name}\s+(\d+)", text, re.MULTILINE)[0])
