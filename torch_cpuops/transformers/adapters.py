"""Keeps peft from losing a fine-tune on packed weights."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .._core.when_imported import when_imported
from .._core.wrapping import wrap
from ..packed import PackedModule, PackedTensor, WeightedModule, are_equal
from .dequantizing import declare_untied


def _extend_peft() -> None:
    from peft.tuners.tuners_utils import BaseTuner
    from peft.utils import ModulesToSaveWrapper

    wrap(ModulesToSaveWrapper, "update", _only_dense_layers_learn)
    for name in ("merge_and_unload", "merge_adapter", "unmerge_adapter"):
        wrap(BaseTuner, name, _on_weights_of_their_own)


def load_whole_adapter(stock: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    """transformers' `load_adapter` would only log what a packed layer has no place for."""
    before = set(getattr(model, "peft_config", ()))
    report = stock(model, *args, **kwargs)
    packed = tuple(f"{n}." for n, m in model.named_modules() if isinstance(m, PackedModule))
    if lost := [key for key in getattr(report, "unexpected_keys", ()) if key.startswith(packed)]:
        model.delete_adapter(list(set(model.peft_config) - before))
        raise RuntimeError(
            f"{min(lost)} belongs to a packed layer, where load_adapter cannot put it. peft's "
            "PeftModel.from_pretrained loads embeddings, but packed experts take no adapters"
        )
    return report


def _only_dense_layers_learn(stock: Callable[..., Any], wrapper: Any, *args: Any, **kw: Any) -> Any:
    if any(isinstance(each, PackedTensor) for each in wrapper.original_module.parameters()):
        raise ValueError(
            "peft's modules_to_save, which includes a task's head, names a packed layer, and "
            "that cannot learn. Keep it dense, as quantize(model, skip=[name]) does, or make "
            "it a LoRA target"
        )
    return stock(wrapper, *args, **kw)


def _on_weights_of_their_own(stock: Callable[..., Any], tuner: Any, *args: Any, **kw: Any) -> Any:
    """peft adds each adapter to its layer's `weight`, which packs the sum again.

    That would also change a layer that is tied to it, and half precision would round a small
    adapter away first.
    """
    from peft.tuners.tuners_utils import BaseTunerLayer

    adapted: dict[str, Any] = {
        name: layer
        for name, layer in tuner.model.named_modules()
        if isinstance(layer, BaseTunerLayer) and isinstance(layer.get_base_layer(), WeightedModule)
    }
    if not adapted:
        return stock(tuner, *args, **kw)
    _check_finite(adapted)
    before = {base: base.weight for base in (each.get_base_layer() for each in adapted.values())}
    for layer, weight in before.items():
        layer.weight = PackedTensor.parameter(weight.contents, torch.float32)
    try:
        return stock(tuner, *args, **kw)
    finally:
        _restore(tuner.model, before)


def _check_finite(adapted: dict[str, nn.Module]) -> None:
    """A packed weight would refuse this, but only after the layers before it had been merged."""
    for name, layer in adapted.items():
        for key, parameter in layer.named_parameters(prefix=name):
            if not (isinstance(parameter, PackedTensor) or parameter.isfinite().all()):
                raise ValueError(f"{key} holds a NaN or an infinity, so nothing was merged")


def _restore(model: nn.Module, before: dict[Any, PackedTensor]) -> None:
    """Gives each layer its dtype again, and its ties where the values still agree."""
    sharers: dict[int, list[Any]] = {}
    for layer in model.modules():
        if isinstance(weight := before.get(layer, layer._parameters.get("weight")), PackedTensor):
            sharers.setdefault(id(weight), []).append(layer)
    for layers in sharers.values():
        if not (merged := [layer for layer in layers if layer in before]):
            continue
        weight = before[merged[0]]
        if all(are_equal(layer.weight, merged[0].weight) for layer in layers):
            weight.hold(merged[0].weight.contents)
            for layer in merged:
                layer.weight = weight
        else:
            for layer in merged:
                layer.weight.hold(layer.weight.contents, weight.dtype)
            declare_untied(model, set(layers))


when_imported("peft", _extend_peft)
