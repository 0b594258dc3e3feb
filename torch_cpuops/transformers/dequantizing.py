"""Turns packed linear layers and embeddings back into torch's own."""

from typing import Any

import torch
from torch import nn

from .._core.fusing import is_ours, runs_own_code
from ..packed import PackedEmbedding, PackedLinear
from .patching import require_module


def dequantize(model: nn.Module) -> None:
    """Replaces, in place, packed linear layers and embeddings with dense, frozen ones.

    Adapters on them stay. A tied head gets a weight of its own, so that merging into it leaves the
    embedding alone. Routed experts stay packed.
    """
    require_module(model)
    if isinstance(model, PackedLinear | PackedEmbedding):
        raise ValueError(
            "model is one layer, which cannot replace itself: put it in an nn.Sequential"
        )
    layers = {
        name: module
        for name, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, PackedLinear | PackedEmbedding)
    }
    for name, layer in layers.items():
        if not (is_ours(type(layer)) and runs_own_code(layer, _is_for_training, for_good=True)):
            raise ValueError(f"{name} is a subclass, or has hooks or a forward that would be lost")
    dense = {layer: _dense_copy(layer) for layer in dict.fromkeys(layers.values())}
    for name, layer in layers.items():
        model.set_submodule(name, dense[layer])
    declare_untied(model, set(dense.values()))


def _is_for_training(hook: object) -> bool:
    """transformers leaves this one on the embedding after gradient checkpointing."""
    return getattr(hook, "__name__", None) == "make_inputs_require_grads"


def _dense_copy(layer: PackedLinear | PackedEmbedding) -> nn.Module:
    weight, (rows, columns) = layer.weight.clone(), layer.weight.shape
    dense: nn.Module
    if isinstance(layer, PackedEmbedding):
        dense = nn.Embedding(rows, columns, layer.padding_idx, device="meta")
    else:
        with torch.device("meta"):
            dense = _conv1d(rows, columns) if layer.is_transposed else nn.Linear(columns, rows)
        weight = weight.T.contiguous() if layer.is_transposed else weight
        dense.register_parameter("bias", layer.bias)
    dense.weight = nn.Parameter(weight, requires_grad=False)
    dense._forward_hooks = layer._forward_hooks
    return dense.train(layer.training)


def _conv1d(outputs: int, inputs: int) -> nn.Module:
    from transformers.pytorch_utils import Conv1D

    return Conv1D(outputs, inputs)


def declare_untied(model: nn.Module, changed: set[nn.Module]) -> None:
    """Or `from_pretrained` and peft would expect a head among these to equal the embedding."""
    module: Any
    for module in model.modules():
        get_head = getattr(module, "get_output_embeddings", None)
        if get_head and (head := get_head()) is not None and changed.intersection(head.modules()):
            module.config.tie_word_embeddings = False
