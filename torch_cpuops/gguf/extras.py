"""Imports the `transformers` extra's packages when a loader first needs them."""

import importlib
from types import ModuleType


def import_extra(package: str, purpose: str = "loading a GGUF model") -> ModuleType:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise ImportError(
            f"{purpose} needs {package}: install torch-cpuops with its `transformers` extra"
        ) from error
