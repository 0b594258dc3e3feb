"""Makes `fully_shard` pass over packed weights, which it would expand to cut them up."""

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.distributed.fsdp._fully_shard import _fsdp_init

from .._core.wrapping import wrap
from ..packed import PackedTensor


def extend() -> None:
    wrap(_fsdp_init, "_get_managed_states", _without_packed_weights)


def _without_packed_weights(
    stock: Callable[..., Any], modules: list[nn.Module], ignored_params: Any = None
) -> Any:
    parameters = (each for module in modules for each in module.parameters(recurse=False))
    packed = {each for each in parameters if isinstance(each, PackedTensor)}
    return stock(modules, packed.union(ignored_params or ()))
