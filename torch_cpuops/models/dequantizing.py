"""Turns packed layers back into dense ones."""

from typing import Any

from torch import nn

from .._core.fusing import is_ours, runs_own_code
from ..packed import check_is_container, kind_of_packed, put_layer
from .patching import require_module


def dequantize(model: nn.Module) -> None:
    """Replaces, in place, packed layers with dense, frozen ones.

    Adapters on them stay. A tied head gets a weight of its own, so that merging into it leaves the
    embedding alone. Routed experts stay packed.
    """
    require_module(model)
    if kind_of_packed(model) is not None:
        check_is_container(model)
    layers = dict(model.named_modules(remove_duplicate=False))
    dense: dict[nn.Module, nn.Module] = {}
    for name, layer in layers.items():
        kind = None if layer in dense else kind_of_packed(layer)
        if kind is None or (restored := kind.restore(layer)) is None:
            continue
        is_known = is_ours(type(layer)) or layer.dense_subclass is not None
        if not (is_known and runs_own_code(layer, _is_for_training, for_good=True)):
            raise ValueError(f"{name} is a subclass, or has hooks or a forward that would be lost")
        restored._forward_hooks = layer._forward_hooks  # which its handle removes the hook from
        dense[layer] = restored
    for name, layer in layers.items():
        if layer in dense:
            put_layer(model, name, dense[layer])
    declare_untied(model, set(dense.values()))


def _is_for_training(hook: object) -> bool:
    """transformers leaves this one on the embedding after gradient checkpointing."""
    return getattr(hook, "__name__", None) == "make_inputs_require_grads"


def declare_untied(model: nn.Module, changed: set[nn.Module]) -> None:
    """Or `from_pretrained` and peft would expect a head among these to equal the embedding."""
    module: Any
    for module in model.modules():
        get_head = getattr(module, "get_output_embeddings", None)
        if get_head and (head := get_head()) is not None and changed.intersection(head.modules()):
            module.config.tie_word_embeddings = False
