"""Loads the compiled library, which registers `torch.ops.cpuops`."""

from pathlib import Path

import torch

from .rebuild import matching_library


def _load() -> None:
    package = Path(__file__).parents[1]
    path = matching_library(package)
    try:
        torch.ops.load_library(str(path))
    except OSError as error:
        if path.parent != package:
            remedy = "Delete that file, and the next import will build it again."
        elif (package.parent / "setup.py").exists():
            remedy = "This is the source folder: run `make build` there, or start Python elsewhere."
        else:
            remedy = "Reinstall with `pip install --no-build-isolation .` in the source folder."
        raise ImportError(
            f"torch_cpuops could not load its library {path}: {error.__cause__ or error}. {remedy}"
        ) from error


_load()
ops = torch.ops.cpuops


def isa() -> str:
    """The name of the instruction set whose kernels are in use."""
    return ops._isa()


isa()  # a CPUOPS_ISA that this CPU lacks fails here, not in the middle of a model
