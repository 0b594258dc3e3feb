"""Keeps peft from losing a fine-tune on packed weights."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from ..._core.when_imported import when_imported
from ..._core.wrapping import wrap
from ...packed import (
    STATE_KEYS,
    PackedModule,
    PackedTensor,
    WeightedModule,
    are_equal,
    stored_contents,
)
from ..dequantizing import declare_untied


def _extend_peft() -> None:
    import peft
    from peft.tuners.tuners_utils import BaseTuner
    from peft.utils import ModulesToSaveWrapper

    for home in (peft, getattr(peft, "functional", None), peft.peft_model, peft.utils):
        wrap(home, "get_peft_model_state_dict", _with_dense_embeddings)
    wrap(ModulesToSaveWrapper, "update", _only_dense_layers_learn)
    for name in ("merge_and_unload", "merge_adapter", "unmerge_adapter"):
        wrap(BaseTuner, name, _on_weights_of_their_own)


def _with_dense_embeddings(stock: Callable[..., Any], model: Any, *args: Any, **kw: Any) -> Any:
    """An adapter may bring its embedding and head. A dense model would drop their blocks."""
    tensors = stock(model, *args, **kw)
    for name in [key.removesuffix(".blocks") for key in tensors if key.endswith(".blocks")]:
        if isinstance(layer := model.get_submodule(name), WeightedModule):
            entries = {key: tensors.pop(f"{name}.{key}", None) for key in STATE_KEYS}
            contents = stored_contents(layer.weight.contents, entries, assign=True)
            tensors[f"{name}.weight"] = PackedTensor.parameter(contents, layer.weight.dtype).clone()
    return tensors


def load_whole_adapter(stock: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    """transformers' `load_adapter` would only log what a packed layer has no place for."""
    packed = tuple(f"{n}." for n, m in model.named_modules() if isinstance(m, PackedModule))
    before = set(getattr(model, "peft_config", ()))
    try:
        report = stock(model, *args, **kwargs)
        unexpected = getattr(report, "unexpected_keys", ())
        if lost := [key for key in unexpected if key.startswith(packed)]:
            raise RuntimeError(
                f"{min(lost)} belongs to a packed layer, where load_adapter cannot put it. peft's "
                "PeftModel.from_pretrained loads embeddings, but packed experts take no adapters"
            )
    except Exception:
        if packed and (added := set(getattr(model, "peft_config", ())) - before):
            model.delete_adapter(list(added))
        raise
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

    bases = [m.get_base_layer() for m in tuner.model.modules() if isinstance(m, BaseTunerLayer)]
    before = {base: base.weight for base in bases if isinstance(base, WeightedModule)}
    if not before:
        return stock(tuner, *args, **kw)
    with _all_or_nothing(tuner.model):
        for layer, weight in before.items():
            layer.weight = PackedTensor.parameter(weight.contents, torch.float32)
        result = stock(tuner, *args, **kw)
    _restore(tuner.model, before)
    return result


@contextmanager
def _all_or_nothing(model: nn.Module) -> Iterator[None]:
    """peft merges and unloads layer by layer, and would leave half an adapter."""
    from peft.tuners.tuners_utils import BaseTunerLayer

    modules: list[Any] = list(model.modules())
    adapted = [module for module in modules if isinstance(module, BaseTunerLayer)]
    tables = [(table, dict(table)) for m in modules for table in (m._modules, m._parameters)]
    merged = [(layer, list(getattr(layer, "merged_adapters", ()))) for layer in adapted]
    bases = {each for layer in adapted for each in layer.get_base_layer().parameters()}
    values = [(each, each.detach().clone()) for each in bases if not isinstance(each, PackedTensor)]
    try:
        yield
    except BaseException:
        for table, entries in tables:
            table.update(entries)
        for layer, names in merged:
            layer.merged_adapters = names
        for parameter, old in values:
            parameter.data = old
        raise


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
