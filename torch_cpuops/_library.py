"""Loads the compiled library, which registers `torch.ops.cpuops`."""

from pathlib import Path

import torch


def _load() -> None:
    path = Path(__file__).with_name("_C.so")
    try:
        torch.ops.load_library(str(path))
    except OSError as error:
        raise ImportError(
            f"torch_cpuops could not load its compiled library {path}: {error.__cause__ or error}. "
            "In a checkout, run `make build`; otherwise reinstall with "
            "`pip install --no-build-isolation .`"
        ) from error


_load()
ops = torch.ops.cpuops


def isa() -> str:
    """The name of the instruction set whose kernels are in use."""
    return ops._isa()


isa()  # a CPUOPS_ISA that this CPU lacks fails here, not in the middle of a model
