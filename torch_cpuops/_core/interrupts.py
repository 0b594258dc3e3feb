"""Lets Ctrl-C end the command at once and in silence. The package imports this before torch.

A KeyboardInterrupt inside the import of torch or transformers gives a traceback or an abort.
"""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager


def _is_the_command() -> bool:
    if sys.argv[:1] == ["-m"]:  # Python is still looking for the module
        return sys.orig_argv[-len(sys.argv)] in ("torch_cpuops", "-mtorch_cpuops")
    return os.path.basename(sys.argv[0] if sys.argv else "") == "torch-cpuops"


_ends_at_once = _is_the_command() and signal.getsignal(signal.SIGINT) is signal.default_int_handler
if _ends_at_once:
    signal.signal(signal.SIGINT, signal.SIG_DFL)


@contextmanager
def raising() -> Iterator[None]:
    """Within this, Ctrl-C raises KeyboardInterrupt as usual."""
    if _ends_at_once:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    finally:
        if _ends_at_once:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
