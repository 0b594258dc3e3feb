"""Peak resident memory of one call, on Linux with glibc."""

import ctypes
import gc
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any


def _status_bytes(field: str) -> int:
    status = Path("/proc/self/status").read_text()
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", status)[0])


def peak_growth(call: Callable[[], Any]) -> tuple[Any, int]:
    """The call's result, and by how many bytes resident memory rose at its highest."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or the call would reuse freed memory unseen
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = _status_bytes("VmRSS")
    result = call()
    return result, _status_bytes("VmHWM") - before


def peak_resident() -> int:
    """The process's highest resident memory in bytes, since `peak_growth` was last called."""
    return _status_bytes("VmHWM")
