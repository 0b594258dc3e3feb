"""Print versions, the instruction set in use and the number of threads."""

import argparse
import platform

import torch

from .. import __version__
from .._dispatch import runs_native
from .._library import isa, ops


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """There are none."""


def run(args: argparse.Namespace) -> None:
    facts = {
        "torch-cpuops": __version__,
        "torch": torch.__version__,
        "python": platform.python_version(),
        "instruction set": f"{isa()} (this CPU has {', '.join(ops._supported_isas())})",
        "threads": torch.get_num_threads(),
        "kernels": "on" if runs_native() else "off (CPUOPS_DISABLE is set)",
    }
    for name, value in facts.items():
        print(f"{name:<16} {value}")
