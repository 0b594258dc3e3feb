"""The transformers releases that the tests have run on."""

import sys

TESTED = ("5.26", "5.27")


def loaded_release() -> str | None:
    """The version of transformers, if it is in use: `patch` takes plain modules too."""
    return getattr(sys.modules.get("transformers"), "__version__", None)


def is_tested_release() -> bool:
    return ".".join((loaded_release() or "").split(".")[:2]) in TESTED
