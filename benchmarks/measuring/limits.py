"""The machine's peak arithmetic and read bandwidth, on the instruction set in use."""

import ctypes
import json
import mmap
import os
import subprocess
import tempfile
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import torch

import torch_cpuops as cpuops

CSRC = Path(__file__).parents[2] / "csrc"
BEYOND_CACHE = 1 << 30


class Limit:
    """A contender that does nothing but use one resource. `work` is what one call does."""

    def __init__(self, run: Callable[[], float]) -> None:
        self.run = run
        self.work = run()


@cache
def _library() -> ctypes.CDLL:
    isa = cpuops.isa()
    machines = json.loads((CSRC / "isa/targets.json").read_text()).values()
    flags = next(targets[isa]["flags"] for targets in machines if isa in targets)
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder, "limits.so")
        command = [
            os.environ.get("CXX", "c++"),
            "-std=c++20",
            "-O2",
            "-fopenmp",
            "-shared",
            "-fPIC",
        ]
        command += [*flags.split(), f"-I{CSRC}", f"-DCPUOPS_ISA={isa}"]
        subprocess.run([*command, Path(__file__).with_suffix(".cpp"), "-o", built], check=True)
        library = ctypes.CDLL(str(built))
    for function in (
        library.fma_peak,
        library.int8_peak,
        library.wide_int8_peak,
        library.read_memory,
    ):
        function.restype = ctypes.c_double
    return library


@cache
def fma() -> Limit:
    return Limit(partial(_library().fma_peak, torch.get_num_threads(), ctypes.c_int64(2_000_000)))


@cache
def int8() -> Limit:
    return Limit(partial(_library().int8_peak, torch.get_num_threads(), ctypes.c_int64(2_000_000)))


@cache
def wide_int8() -> Limit:
    rounds = ctypes.c_int64(2_000_000)
    return Limit(partial(_library().wide_int8_peak, torch.get_num_threads(), rounds))


@cache
def read() -> Limit:
    """From huge pages where the system gives them, which is the higher bar."""
    memory = mmap.mmap(-1, BEYOND_CACHE, flags=mmap.MAP_PRIVATE)
    if hasattr(mmap, "MADV_HUGEPAGE"):
        memory.madvise(mmap.MADV_HUGEPAGE)
    data = torch.frombuffer(memory, dtype=torch.uint8).fill_(1)

    def run() -> float:
        address, size = ctypes.c_void_p(data.data_ptr()), ctypes.c_int64(BEYOND_CACHE)
        return _library().read_memory(torch.get_num_threads(), address, size)

    return Limit(run)
