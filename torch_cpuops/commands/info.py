"""Print versions, the instruction set in use, unused CPU features and the number of threads."""

import argparse
import platform

import torch

from .._core import __version__
from .._core.dispatch import uses_kernel
from .._core.library import isa, ops
from .threads import set_threads

# Features that could speed up these kernels, in PyTorch's names. Remove one when a kernel uses it.
_UNUSED_FEATURES = (
    *("amx_int8", "amx_bf16", "amx_fp16", "avx512_fp16", "avx512_vbmi", "avx10_2"),
    *("avx_vnni_int8", "avx_ne_convert", "i8mm", "bf16", "fp16_arith", "sve", "sme"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """There are none."""


def run(args: argparse.Namespace) -> None:
    set_threads()
    sets, features = ops._supported_isas(with_opt_in=True), torch.cpu.get_capabilities()
    automatic = ops._supported_isas()
    opt_in = [name for name in sets if name not in automatic]
    unused = [name for name in _UNUSED_FEATURES if features.get(name)]
    facts = {
        "torch-cpuops": __version__,
        "torch": torch.__version__,
        "python": platform.python_version(),
        "instruction set": f"{isa()} (this CPU has {', '.join(sets)})",
        "opt-in": opt_in
        and f"{', '.join(opt_in)} (rounds more coarsely; used only if CPUOPS_ISA names it)",
        "unused": unused and f"{', '.join(unused)} (in this CPU, and in no kernel)",
        "threads": torch.get_num_threads(),
        "kernels": "on" if uses_kernel() else "off (CPUOPS_DISABLE is set)",
    }
    for name, value in facts.items():
        if value:
            print(f"{name:<16} {value}")
