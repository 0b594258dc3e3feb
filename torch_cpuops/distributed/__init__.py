"""DTensor's rules for the ops, and how packed layers are split and placed.

Each takes effect when its library is imported, so there is nothing to call.
"""

from importlib import import_module
from typing import Any

from .._core.when_imported import when_imported


def _ours(name: str) -> Any:
    return import_module(f".{name}", __name__)


when_imported("accelerate", lambda: _ours("offloading").extend())
when_imported("torch.distributed.fsdp", lambda: _ours("fsdp").extend())
when_imported("torch.distributed.tensor", lambda: _ours("rules").register())
when_imported("torch.distributed.tensor.parallel.style", lambda: _ours("styles").extend())
