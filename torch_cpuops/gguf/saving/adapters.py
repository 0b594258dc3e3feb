"""Sees through peft's wrappers, and merges one layer at a time into a copy of it."""

import copy
import sys
from typing import Any

import torch
from torch import nn

from ...packed import PackedTensor


def unwrapped(module: Any) -> tuple[nn.Module, Any]:
    """The module that a wrapper of peft's stands for, and the adapter to merge into it, if any."""
    if "peft" not in sys.modules:
        return module, None
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils import ModulesToSaveWrapper, TrainableTokensWrapper

    if isinstance(module, TrainableTokensWrapper):
        return unwrapped(module.token_adapter)
    if isinstance(module, ModulesToSaveWrapper):
        active = [name for name in module.active_adapters if name in module.modules_to_save]
        is_used = active and not module.disable_adapters
        return unwrapped(module.modules_to_save[active[0]] if is_used else module.original_module)
    if not isinstance(module, BaseTunerLayer):
        return module, None
    is_as_it_runs = module.merged != module.disable_adapters
    return module.get_base_layer(), None if is_as_it_runs else module


def merged_copy(adapter: Any) -> nn.Module:
    """Its base layer, dense and in float32, with what the adapter adds."""
    dense = {id(each): _float_copy(each) for each in adapter.get_base_layer().parameters()}
    twin = copy.deepcopy(adapter, dense).eval()
    try:
        if twin.disable_adapters:
            if twin.merged:
                twin.unmerge()
        elif hasattr(twin, "unload_and_optionally_merge_module"):  # which may be nested
            return twin.unload_and_optionally_merge_module(True, False, None)
        else:
            twin.merge()
    except (NotImplementedError, RuntimeError) as error:
        raise ValueError(f"peft cannot merge its adapter: {error}") from error
    return twin.get_base_layer()


def _float_copy(parameter: nn.Parameter) -> nn.Parameter:
    if isinstance(parameter, PackedTensor):
        values = PackedTensor.parameter(parameter.contents, torch.float32).clone()
    else:
        values = parameter.detach().to(torch.float32, copy=True)
    return nn.Parameter(values, requires_grad=False)
