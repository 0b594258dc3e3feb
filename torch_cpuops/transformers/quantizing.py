"""Packs the linear layers, embeddings and routed experts of any model."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from ..packed import (
    PackedEmbedding,
    PackedLinear,
    PackedMatrix,
    check_quantizable,
    pack,
    replace_layers,
)
from ..packed import quantize as quantize_weight
from . import quantizing_experts
from .fusion import fuse
from .patching import require_module
from .report import Entry, Report

_KINDS = (nn.Linear, nn.Embedding)


def quantize(model: nn.Module, format: str = "Q8_0", *, skip: Sequence[str] = ()) -> Report:
    """Replaces, in place, linear layers, embeddings and experts with packed ones, and calls `fuse`.

    Layers that share a weight share the packed matrix. `format` is `"Q8_0"` or `"Q4_0"`, and `skip`
    holds patterns of names to leave, such as `"lm_head"` or `"*.wo"`.

    Returns:
        A report, which prints as a table of what was packed and what was left, and why.
    """
    require_module(model)
    check_quantizable(format)
    if isinstance(model, _KINDS) or quantizing_experts.is_experts(model):
        raise ValueError(
            "model is one layer, which cannot replace itself: put it in an nn.Sequential"
        )
    kinds = {name: type(m).__name__ for name, m in model.named_modules(remove_duplicate=False)}
    matrices: dict[Tensor, PackedMatrix] = {}

    def packed_copy(layer: Any) -> nn.Module:
        if not isinstance(layer, _KINDS):
            return quantizing_experts.packed_copy(layer, format)
        weight = layer.weight
        if type(weight) is not nn.Parameter:
            raise ValueError(f"its weight is a {type(weight).__name__}, not a plain parameter")
        if getattr(layer, "max_norm", None) is not None:
            raise ValueError("it has a max_norm, which rewrites its rows")
        if weight not in matrices:
            matrices[weight] = pack(quantize_weight(weight, format), format)
        if isinstance(layer, nn.Embedding):
            table = PackedEmbedding.from_matrix(matrices[weight], weight.dtype)
            table.padding_idx = layer.padding_idx
            return table
        return PackedLinear.from_matrix(matrices[weight], layer.bias)

    experts = {type(module) for module in model.modules() if quantizing_experts.is_experts(module)}
    replaced, left = replace_layers(model, (*_KINDS, *experts), packed_copy, skip)
    fuse(model)
    entries = [Entry(name, kinds[name], True, format) for name in replaced]
    entries += [Entry(name, kinds[name], False, reason) for name, reason in left.items()]
    return Report(tuple(entries))
