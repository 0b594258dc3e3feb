"""Turns packed linear layers and embeddings back into torch's own."""

import torch
from torch import nn

from .._core.fusing import is_ours, runs_own_code
from ..packed import PackedEmbedding, PackedLinear
from .patching import require_module


def dequantize(model: nn.Module) -> None:
    """Replaces, in place, packed linear layers and embeddings with dense, frozen ones.

    Adapters on them stay, and can then be merged. A tied head gets a weight of its own, so that
    merging into it leaves the embedding alone. Routed experts stay packed. The weights get the
    model's dtype, or float32 if it names none.
    """
    require_module(model)
    if isinstance(model, PackedLinear | PackedEmbedding):
        raise ValueError(
            "model is one layer, which cannot replace itself: put it in an nn.Sequential"
        )
    dtype = getattr(model, "dtype", torch.float32)
    layers = {
        name: module
        for name, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, PackedLinear | PackedEmbedding)
    }
    for name, layer in layers.items():
        if not (is_ours(type(layer)) and runs_own_code(layer, _is_for_training, for_good=True)):
            raise ValueError(f"{name} is a subclass, or has hooks or a forward that would be lost")
    dense = {layer: _dense_copy(layer, dtype) for layer in dict.fromkeys(layers.values())}
    for name, layer in layers.items():
        model.set_submodule(name, dense[layer])
    for module in model.modules():
        _declare_untied(module, set(dense.values()))


def _is_for_training(hook: object) -> bool:
    """transformers leaves this one on the embedding after gradient checkpointing."""
    return getattr(hook, "__name__", None) == "make_inputs_require_grads"


def _dense_copy(layer: PackedLinear | PackedEmbedding, dtype: torch.dtype) -> nn.Module:
    rows, columns = layer.weight.shape
    dense: nn.Module
    if isinstance(layer, PackedEmbedding):
        dense = nn.Embedding(rows, columns, layer.padding_idx, device="meta")
    else:
        dense = nn.Linear(columns, rows, device="meta")
        dense.register_parameter("bias", layer.bias)
    dense.weight = nn.Parameter(layer.weight.to(dtype, copy=True), requires_grad=False)
    dense._forward_hooks = layer._forward_hooks
    return dense.train(layer.training)


def _declare_untied(module: nn.Module, replaced: set[nn.Module]) -> None:
    """Or `from_pretrained` would expect a saved head to equal the embedding."""
    get_head = getattr(module, "get_output_embeddings", None)
    if get_head and (head := get_head()) is not None and replaced.intersection(head.modules()):
        module.config.tie_word_embeddings = False  # type: ignore[union-attr]
