"""Tells, at almost no cost, that some model in the process may have changed."""

import functools

from torch.nn.modules import module as torch_module
from torch.utils.hooks import RemovableHandle

_count = 0


def note(*_: object) -> None:
    global _count
    _count += 1


@functools.cache
def _listen() -> None:
    torch_module.register_module_module_registration_hook(note)
    torch_module.register_module_parameter_registration_hook(note)


def stamp() -> tuple[int, int]:
    """Differs once a hook, a module or a parameter was registered, or a packed weight written."""
    _listen()
    return RemovableHandle.next_id, _count
