"""DTensor's rules for the ops, and tensor parallelism for the packed layers.

Each takes effect when its part of torch is imported, so there is nothing to call.
"""

from .._core.when_imported import when_imported


def _register_rules() -> None:
    from .rules import register

    register()


def _extend_styles() -> None:
    from .styles import extend

    extend()


def _extend_fsdp() -> None:
    from .fsdp import extend

    extend()


when_imported("torch.distributed.fsdp", _extend_fsdp)
when_imported("torch.distributed.tensor", _register_rules)
when_imported("torch.distributed.tensor.parallel.style", _extend_styles)
