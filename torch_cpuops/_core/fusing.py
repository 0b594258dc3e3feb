"""The one answer to "may this module be fused?"."""

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.nn.modules import module as torch_module


class EquivalentForward:
    """Marks a replaced `forward` that is known to compute what the class's own does."""


def may_fuse(module: nn.Module, kind: type | None = None, *, for_good: bool = False) -> bool:
    """Whether a kernel may stand in for calling `module`, without skipping anyone's code.

    That needs no hook, global ones included, and no replaced `forward`, on it or on its children.
    With a `kind`, it must also be one, and not somebody else's subclass.
    `for_good` asks about swapping it for another module, on which global hooks would still run.
    """
    if not (kind is None or is_kind(module, kind)) or not runs_own_code(module, for_good=for_good):
        return False
    children = module._modules
    return not children or all(
        child is None or may_fuse(child, for_good=True) for child in children.values()
    )


def is_kind(module: nn.Module, kind: type) -> bool:
    own = type(module)
    return own is kind or (issubclass(own, kind) and is_ours(own))


def runs_own_code(
    module: nn.Module, is_idle: Callable[[Any], bool] | None = None, *, for_good: bool = False
) -> bool:
    """As `may_fuse`, of this module alone. `is_idle` picks out hooks that may be skipped."""
    if _has_own_hooks(module) and not (is_idle and all(map(is_idle, _own_hooks(module)))):
        return False
    if are_hooks_global() and not for_good:
        return False
    if "forward" not in module.__dict__:
        return True
    forward = module.__dict__["forward"]
    is_restored = getattr(forward, "__func__", None) is type(module).forward
    return is_restored or isinstance(forward, EquivalentForward)


def is_ours(kind: type) -> bool:
    return kind.__module__.startswith("torch_cpuops.")


def _has_own_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


def _own_hooks(module: nn.Module) -> list[Any]:
    kinds = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
    return [hook for kind in kinds for hook in getattr(module, kind).values()]


def are_hooks_global() -> bool:
    return bool(
        torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )
