"""Chooses the commands' number of threads."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import torch

from .._core.cgroups import groups

_ROOT = Path("/")
_QUOTA_FILES = {1: ("cpu.cfs_quota_us", "cpu.cfs_period_us"), 2: ("cpu.max",)}


def set_threads(asked: int | None = None) -> None:
    """torch counts the host's cores. Threads beyond a container's quota only spend it spinning."""
    if asked is not None:
        torch.set_num_threads(asked)
    elif not (os.environ.get("OMP_NUM_THREADS") or os.environ.get("MKL_NUM_THREADS")):
        default = torch.get_num_threads()
        if (quota := min(_quotas(), default=default)) < default:
            torch.set_num_threads(quota)


def _quotas() -> Iterator[int]:
    """In whole cores."""
    for version, group in groups("cpu", _ROOT):
        with suppress(OSError, ValueError):  # No quota reads "max", or -1.
            text = " ".join((group / name).read_text() for name in _QUOTA_FILES[version])
            quota, period = map(int, text.split())
            if quota > 0:
                yield max(quota // period, 1)
