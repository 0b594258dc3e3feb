"""Imports transformers when a loader first needs it."""

from types import ModuleType


def import_transformers() -> ModuleType:
    try:
        import transformers
    except ImportError as error:
        raise ImportError(
            "loading a GGUF model needs transformers: install torch-cpuops with its "
            "`transformers` extra"
        ) from error
    return transformers
