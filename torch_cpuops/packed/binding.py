"""Looks a layer's kernel and arguments up once, for a caller that runs it again and again."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from .._core.fusing import may_fuse
from .functions import KernelCall, linear_call
from .linear import can_share_input, project_call
from .mlp import PackedMLP, mlp_call


def bind(module: Any, like: Tensor) -> Callable[[Tensor], Tensor]:
    """What calls `module` on inputs like `like`, without gradients: its op, or else itself.

    The op does not notice later changes to the module.
    """
    if may_fuse(module, PackedMLP):
        return _bound(mlp_call(like, module)) or module
    if can_share_input(like, (module,)):
        options = (module.bias, module.activations, module.signs, module.block_size)
        return _bound(linear_call(module.matrix, *options)) or module
    return module


def bind_shared(layers: Sequence[Any], like: Tensor) -> Callable[[Tensor], Sequence[Tensor]]:
    """As `bind`, for `project`."""
    return _bound(project_call(like, layers)) or (lambda x: [layer(x) for layer in layers])


def _bound(found: KernelCall | None) -> Callable[[Tensor], Any] | None:
    if found is None:
        return None
    op, arguments = found
    return lambda x: op(x, *arguments)
