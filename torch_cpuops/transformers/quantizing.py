"""Packs the linear layers, embeddings and routed experts of any model."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

from torch import nn

from ..packed import (
    PackedEmbedding,
    PackedLinear,
    PackedMatrix,
    PackedModule,
    check_quantizable,
    is_slightly_changed,
    replace_layers,
    rounded,
    skip_patterns,
)
from . import quantizing_experts
from .fusion import fuse
from .patching import require_module
from .report import Entry, Report

_KINDS = (nn.Linear, nn.Embedding)


def quantize(model: nn.Module, format: str = "Q8_0", *, skip: Sequence[str] = ()) -> Report:
    """Replaces, in place, linear layers, embeddings and experts with packed ones, and calls `fuse`.

    Layers that share a weight share the packed matrix. `format` is `"Q8_0"` or `"Q4_0"`, and `skip`
    holds patterns of names to leave, such as `"lm_head"` or `"*.wo"`.

    Weights that were in that format before a small change, as after a merge into dequantized
    layers, become Q8_0, rounded so that the change survives.

    Returns:
        A report, which prints as a table of what was packed and what was left, and why.
    """
    require_module(model)
    check_quantizable(format)
    if _is_packable(model):
        raise ValueError(
            "model is one layer, which cannot replace itself: put it in an nn.Sequential"
        )
    modules = dict(model.named_modules(remove_duplicate=False))
    layers = {name: module for name, module in modules.items() if _is_packable(module)}
    skip = skip_patterns(skip)
    for pattern in skip:
        if not any(fnmatchcase(name, pattern) for name in layers):
            remedy = f"; {pattern + '.*'!r} is all that it holds" if pattern in modules else ""
            raise ValueError(f"skip's {pattern!r} matches no layer that could be packed{remedy}")

    # A subclass of torch's layers is examined as one of them, and left.
    others = {type(layer) for layer in layers.values() if not isinstance(layer, _KINDS)}
    packed_copy = partial(_packed_copy, format=format, matrices={})
    replaced, left = replace_layers(model, (*_KINDS, *others), packed_copy, skip)
    fuse(model)
    details = {name: _detail(model.get_submodule(name), format) for name in replaced} | left
    return Report(
        tuple(Entry(n, type(layers[n]).__name__, n not in left, d) for n, d in details.items())
    )


def _detail(layer: Any, format: str) -> str:
    held = {layer.packed_weight(name).contents.format for name in layer.weight_prefixes}
    if held == {format}:
        return format
    return f"Q8_0: it was {format} before a small change, such as a merge, that {format} would undo"


def _is_packable(module: nn.Module) -> bool:
    if isinstance(module, PackedModule):
        return False
    is_linear = isinstance(module, _KINDS) or is_transposed_linear(module)
    return is_linear or quantizing_experts.is_experts(module)


def is_transposed_linear(module: nn.Module) -> bool:
    """GPT-2's `Conv1D`."""
    kind = type(module)
    return (kind.__module__, kind.__name__) == ("transformers.pytorch_utils", "Conv1D")


def _packed_copy(layer: Any, format: str, matrices: dict[Any, PackedMatrix]) -> nn.Module:
    """`matrices` holds what has been packed so far, for layers that share a weight."""
    if quantizing_experts.is_experts(layer):
        return quantizing_experts.packed_copy(layer, format)
    if type(layer.weight) is not nn.Parameter:
        raise ValueError(f"its weight is a {type(layer.weight).__name__}, not a plain parameter")
    if getattr(layer, "max_norm", None) is not None:
        raise ValueError("it has a max_norm, which rewrites its rows")
    weight = layer.weight.T if is_transposed_linear(layer) else layer.weight
    place = weight.device, weight.data_ptr(), weight.shape, weight.stride(), weight.dtype
    if place not in matrices:
        matrices[place] = rounded(weight, format, is_slightly_changed(weight, format))
    if isinstance(layer, nn.Embedding):
        table = PackedEmbedding.from_matrix(matrices[place], weight.dtype)
        table.padding_idx = layer.padding_idx
        return table
    linear = PackedLinear.from_matrix(matrices[place], layer.bias, dtype=weight.dtype)
    linear.is_transposed = is_transposed_linear(layer)
    if isinstance(layer.bias, nn.Parameter):
        linear.bias = layer.bias  # itself, which others may share
    return linear
