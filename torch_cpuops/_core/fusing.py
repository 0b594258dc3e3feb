"""The one answer to "may this module be fused?"."""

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
    own = type(module)
    if not (kind is None or own is kind or (issubclass(own, kind) and is_ours(own))):
        return False
    if _has_own_hooks(module) or (_are_hooks_global() and not for_good):
        return False
    if "forward" in module.__dict__:
        forward = module.__dict__["forward"]
        is_restored = getattr(forward, "__func__", None) is own.forward
        if not (is_restored or isinstance(forward, EquivalentForward)):
            return False
    children = module._modules
    return not children or all(
        child is None or may_fuse(child, for_good=True) for child in children.values()
    )


def is_ours(kind: type) -> bool:
    return kind.__module__.startswith("torch_cpuops.")


def _has_own_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )


def _are_hooks_global() -> bool:
    return bool(
        torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )
