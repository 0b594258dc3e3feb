"""The transformers releases that the tests have run on, and trials for the others."""

import contextlib
import functools
import logging
import sys
import warnings
from collections.abc import Callable, Iterator

from ..graph import NotEquivalent, failure_means, laboratory

TESTED = ("5.26", "5.27")


def loaded_release() -> str | None:
    """The version of transformers, if it is in use: `patch` takes plain modules too."""
    return getattr(sys.modules.get("transformers"), "__version__", None)


def is_tested_release() -> bool:
    return ".".join((loaded_release() or "").split(".")[:2]) in TESTED


def release_notes() -> tuple[str, ...]:
    if loaded_release() is None or is_tested_release():
        return ()
    return (
        f"transformers {loaded_release()} is untested (tested: {', '.join(TESTED)}): only modules "
        "that passed their probes were replaced.",
    )


@contextlib.contextmanager
def without_warnings() -> Iterator[None]:
    """The stock functions warn that they are slow, once: keep that for a model that is."""
    logger = logging.getLogger("transformers.integrations.hub_kernels")
    vars(logger)["warning_once"] = lambda *args, **kwargs: None
    try:
        yield
    finally:
        vars(logger).pop("warning_once", None)


def is_safe(trial: Callable[[], bool], otherwise: str) -> bool:
    """Whether a path that relies on transformers' internals may run. If not, warns of the cost."""
    if is_tested_release():
        return True
    try:
        with laboratory(), without_warnings(), failure_means("a trial could not run"):
            if not trial():
                raise NotEquivalent("a trial gave other results than the stock code")
    except NotEquivalent as reason:
        warn_once(f"{otherwise}: {reason}")
        return False
    return True


@functools.cache
def warn_once(message: str) -> None:
    tested = " and ".join(TESTED)
    release = f"transformers {loaded_release()} (torch-cpuops is tested with {tested})"
    warnings.warn(f"Under {release}, {message}.", stacklevel=2)
