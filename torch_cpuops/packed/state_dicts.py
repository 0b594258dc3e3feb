"""A packed weight in a state dict: GGUF's blocks, which no CPU or release will read differently."""

import weakref
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .._core.checks import has_values
from .contents import Contents
from .finite import is_finite
from .formats import TERNARY, describe, format_numbered
from .matrix import pack, unpack
from .quantizers import quantize
from .rotation import Rotation
from .rounding import FINE
from .weight import PackedTensor

STATE_KEYS = ("blocks", "format", "rotation_signs", "rotation_block_size")

# For a matrix's data, the last `load_state_dict` that met it, and what that put in its place.
_loads = WeakIdKeyDictionary()
# Likewise, the load that has made it of a dense weight, and that weight.
_dense_loads = WeakIdKeyDictionary()


def matrix_entries(blocks: Tensor, format: str) -> dict[str, Tensor]:
    entries = {"blocks": blocks}
    if format != TERNARY:  # A tensor, which safetensors can hold.
        entries["format"] = torch.tensor(describe(format).type_id, device="cpu")
    return entries


def rotation_entries(signs: Tensor | None, block_size: int) -> dict[str, Tensor]:
    if signs is None:
        return {}
    size = torch.tensor(block_size, device="cpu")
    return {"rotation_signs": signs.clone(), "rotation_block_size": size}  # others may share them


def stored_contents(old: Contents, entries: dict[str, Any], assign: bool) -> Contents:
    """What `entries`, by `STATE_KEYS`, make of `old`, which they must fit."""
    blocks, type_id, signs, block_size = map(entries.get, STATE_KEYS)
    new = old
    if blocks is not None:
        matrix = pack(blocks, TERNARY if type_id is None else format_numbered(int(type_id)))
        if has_values(blocks) and not is_finite(blocks, matrix.format):
            raise ValueError("it holds a NaN or an infinity")
        data = matrix.data if assign else matrix.data.to(old.data.device)
        new = replace(old, data=data, format=matrix.format, out_features=matrix.out_features)
        expected, found = (list(replace(each, kernel_size=()).shape) for each in (old, new))
        if found != expected:
            raise ValueError(f"expected a matrix of shape {expected}, got {found}")
    if signs is None and block_size is None:
        if blocks is not None and old.signs is not None:
            raise ValueError("the layer has a rotation, but these were saved without one")
        return new
    if signs is None or block_size is None:
        raise ValueError("a rotation needs both rotation_signs and rotation_block_size")
    if old.data.dim() != 1:
        raise ValueError("experts take no rotation")
    return new.rotated(Rotation(int(block_size), signs if assign else signs.clone()))


def adopt_dense(weight: PackedTensor, new: Contents, values: Tensor, load: object) -> PackedTensor:
    """The weight that holds `new`, which was made of these dense values."""
    if loaded_earlier(weight, load) is not None:
        return (
            weight
            if _is_rounding(weight.contents, values)
            else PackedTensor.parameter(new, weight.dtype)
        )
    _dense_loads[new.data] = load, weakref.ref(values)
    weight.hold(new)
    return weight


def _is_rounding(contents: Contents, values: Tensor | None) -> bool:
    """Whether blocks can stand for the dense weight of a layer that is tied to theirs."""
    is_plain = contents.format == FINE and contents.signs is None and has_values(contents.data)
    if values is None or not is_plain or values.shape != contents.shape:
        return False
    return torch.equal(unpack(contents.matrix).to(values.device), quantize(values, FINE))


def loaded_earlier(weight: PackedTensor, load: object) -> Tensor | None:
    """The data that this load has given to a layer that is tied to this weight."""
    earlier, data = _loads.get(weight.packed_data, (None, None))
    return data() if earlier is load else None


def adopt(weight: PackedTensor, new: Contents, assign: bool, load: object) -> PackedTensor:
    """The weight that holds `new`. Tied layers stay tied, unless they were saved apart."""
    old, earlier = weight.contents, loaded_earlier(weight, load)
    dense_load, values = _dense_loads.get(old.data, (None, None))
    if dense_load is load and not _is_rounding(new, values()):
        return PackedTensor.parameter(new, weight.dtype)
    if earlier is not None:
        if has_values(earlier) and not torch.equal(earlier, new.data):
            return PackedTensor.parameter(new, weight.dtype)
        new = replace(new, data=earlier)
    elif new.format == old.format and not assign:
        new = replace(new, data=old.data.copy_(new.data))  # which another process may share
    _loads[old.data] = _loads[new.data] = load, weakref.ref(new.data)
    weight.hold(new)
    return weight
