"""Tells, at almost no cost, that some model in the process may have changed."""

import functools

from torch import nn
from torch.nn.modules import module as torch_module
from torch.utils.hooks import RemovableHandle

_count = 0


def note() -> None:
    global _count
    _count += 1


def _note_if_replaced(module: nn.Module, name: str, _: object) -> None:
    """New modules are built all the time, as by a slice of a `ModuleList`, and change no model."""
    if name in module._modules or name in module._parameters:
        note()


@functools.cache
def _listen() -> None:
    torch_module.register_module_module_registration_hook(_note_if_replaced)
    torch_module.register_module_parameter_registration_hook(_note_if_replaced)


def stamp() -> tuple[int, int]:
    """Differs once a hook was added, a module or parameter replaced, or a packed one written."""
    _listen()
    return RemovableHandle.next_id, _count
