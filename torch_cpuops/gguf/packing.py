"""Decides which tensors stay packed, and warns where that costs memory."""

import math
import warnings

import torch
from torch import nn

from ..packed import TERNARY, describe
from .extras import import_extra
from .layout import StoredTensor
from .reader import readable_type
from .stacks import stacks_by_module
from .tensor_types import FALLBACK_FORMAT

_CALLER = 4  # the stack level of whoever called `load_gguf`


def choose_packed(
    model: nn.Module,
    tensors: dict[str, StoredTensor],
    packed: bool,
    dtype: torch.dtype,
) -> set[str]:
    """The names of the parameters that become packed layers. `tensors` is by parameter name."""
    formats = {
        name: format
        for name, tensor in tensors.items()
        if (format := readable_type(tensor).format) and is_matrix(model, name)
    }
    ternary = {name for name, format in formats.items() if format == TERNARY}
    if not packed:
        for names in stacks_by_module(tensors).values():
            if all(readable_type(tensors[name]).format == TERNARY for name in names):
                ternary.update(names)
        return ternary
    stacks, expanded = _quantized_stacks(tensors)
    if expanded:
        warnings.warn(
            "experts stay packed only if gate, up and down are all quantized, so tensor "
            f"'{expanded[0].name}' and any like it grow {_growth(expanded, dtype.itemsize)}",
            stacklevel=_CALLER,
        )
    kept = [tensors[name] for name in (*formats, *stacks)]
    if fallbacks := [tensor for tensor in kept if readable_type(tensor).is_fallback]:
        types = ", ".join(sorted({tensor.type_name for tensor in fallbacks}))
        import_extra("gguf", f"reading {types} tensors")
        row = describe(FALLBACK_FORMAT)
        warnings.warn(
            f"there is no kernel for {types}, so those tensors are rounded to {FALLBACK_FORMAT} "
            f"and grow {_growth(fallbacks, row.block_bytes / row.block_weights)}",
            stacklevel=_CALLER,
        )
    return {*formats, *stacks}


def is_matrix(model: nn.Module, parameter_name: str) -> bool:
    path, _, attribute = parameter_name.rpartition(".")
    return attribute == "weight" and isinstance(model.get_submodule(path), nn.Linear | nn.Embedding)


def _quantized_stacks(tensors: dict[str, StoredTensor]) -> tuple[list[str], list[StoredTensor]]:
    """The names of those that stay packed; and those beside floats, which packing would round."""
    packed_names, expanded = [], []
    for names in stacks_by_module(tensors).values():
        quantized = [name for name in names if readable_type(tensors[name]).format]
        if quantized == names:
            packed_names += names
        else:
            expanded += [tensors[name] for name in quantized]
    return packed_names, expanded


def _growth(tensors: list[StoredTensor], bytes_per_weight: float) -> str:
    stored = sum(tensor.nbytes for tensor in tensors)
    held = sum(math.prod(tensor.shape) for tensor in tensors) * bytes_per_weight
    return f"from {stored / 1e6:,.1f} MB in the file to {held / 1e6:,.1f} MB in memory"
