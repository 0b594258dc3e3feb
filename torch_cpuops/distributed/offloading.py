"""Makes accelerate keep packed weights where they run: it would look for them in a state dict."""

from collections.abc import Callable
from typing import Any

from accelerate import big_modeling, hooks  # type: ignore[import-untyped]
from torch import nn

from .._core.wrapping import wrap
from ..packed import PackedTensor


def extend() -> None:
    wrap(hooks, "named_module_tensors", _dense_tensors)
    wrap(hooks.AlignDevicesHook, "init_hook", _also_place_packed_weights)
    wrap(big_modeling, "find_tied_parameters", _dense_ties)


def _dense_tensors(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return (pair for pair in stock(*args, **kwargs) if not isinstance(pair[1], PackedTensor))


def _also_place_packed_weights(stock: Callable[..., Any], hook: Any, module: nn.Module) -> Any:
    for weight in module.parameters(recurse=hook.place_submodules):
        if isinstance(weight, PackedTensor) and hook.execution_device is not None:
            weight.convert(lambda tensor: tensor.to(hook.execution_device))
    return stock(hook, module)


def _dense_ties(stock: Callable[..., Any], model: nn.Module, *args: Any, **kwargs: Any) -> Any:
    groups = stock(model, *args, **kwargs)
    return [
        names for names in groups if not isinstance(model.get_parameter(names[0]), PackedTensor)
    ]
