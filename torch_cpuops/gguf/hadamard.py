"""The keys `prism.hadamard.*`: which matrices take a rotated input, and with which signs."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .._core.text import quoted
from ..packed import Contents
from .architectures import EMBEDDING, HEAD
from .layout import StoredTensor
from .metadata import Metadata
from .settings import MAX_WIDTH

_PREFIX = "prism.hadamard."
_TRANSFORM, _AXIS = "normalized-sylvester-walsh-hadamard", "input-last-dimension"
_KEYS = {
    _PREFIX + key
    for key in (
        *("version", "tied_output", "block_size", "transform", "axis", "gdn_v_grouped"),
        *("sign_mode", "sign_widths", "sign_values", "weight_names", "inverse_weight_names"),
    )
}
_ROTATABLE = tuple(
    f".{kind}.weight"
    for kind in (
        *("attn_q", "attn_k", "attn_v", "attn_output", "attn_qkv", "attn_gate", "ssm_out"),
        *("attn_qkv_gate", "ffn_gate", "ffn_up", "ffn_down"),
    )
)


@dataclass(frozen=True)
class Hadamard:
    """The default is no rotation. A tied head is rotated exactly when the embedding is."""

    names: frozenset[str] = frozenset()
    block_size: int = 1
    signs: dict[int, Tensor] = field(default_factory=dict)  # by input width
    value_heads_grouped: bool = False  # `ssm_out` was rotated in transformers' order of heads


def read_hadamard(
    metadata: Metadata, tensors: dict[str, StoredTensor], skip: Callable[[str], bool]
) -> Hadamard:
    metadata.refuse_unknown("prism.", _KEYS)
    if not any(key in metadata for key in _KEYS - {_PREFIX + "tied_output"}):
        _check_tying(metadata, version=None)
        return Hadamard()
    version = metadata.integer(_PREFIX + "version", 1, 2)
    _check_tying(metadata, version)
    metadata.choice(_PREFIX + "transform", (_TRANSFORM,))
    metadata.choice(_PREFIX + "axis", (_AXIS,))
    names = _rotated_names(metadata, tensors, skip)
    if (version == 2) != (HEAD not in tensors and EMBEDDING in names):
        raise ValueError(
            f"key '{_PREFIX}version' is {version}, but it must be 2 exactly when "
            f"'{EMBEDDING}' is rotated and there is no '{HEAD}'"
        )
    widths = {tensors[name].shape[-1]: name for name in names}
    return Hadamard(
        frozenset(names),
        _block_size(metadata, widths),
        _signs(metadata, widths),
        metadata.flag(_PREFIX + "gdn_v_grouped"),
    )


def hadamard_metadata(
    matrices: Mapping[str, Contents],
    is_grouped: Callable[[str], bool | None],
    tensor_names: Collection[str],
) -> dict[str, Any]:
    """A file has one block size, one order of value heads, and one vector of signs for a width."""
    rotated = {
        name: each.signs.tolist() for name, each in matrices.items() if each.signs is not None
    }
    if not rotated:
        return {}
    shared: dict[Any, Any] = {}
    for name, signs in rotated.items():
        own = {"block": matrices[name].block_size, "grouped": is_grouped(name), len(signs): signs}
        if any(x is not None and shared.setdefault(key, x) != x for key, x in own.items()):
            raise ValueError(f"tensor {quoted(name)} is not rotated as those before it are")
    widths = list(dict.fromkeys(len(signs) for signs in rotated.values()))
    is_tied = EMBEDDING in rotated and HEAD not in tensor_names
    keys = {
        "version": 2 if is_tied else 1,
        "tied_output": is_tied,
        "block_size": shared["block"],
        "transform": _TRANSFORM,
        "axis": _AXIS,
        "gdn_v_grouped": shared.get("grouped", False),
        "sign_mode": "explicit",
        "sign_widths": widths,
        "sign_values": [sign for width in widths for sign in shared[width]],
        "weight_names": [name for name in rotated if name != EMBEDDING],
        "inverse_weight_names": [name for name in rotated if name == EMBEDDING],
    }
    return {_PREFIX + key: value for key, value in keys.items()}


def _check_tying(metadata: Metadata, version: int | None) -> None:
    if metadata.flag(_PREFIX + "tied_output") != (version == 2):
        raise ValueError(f"key '{_PREFIX}tied_output' must be true in version 2, and only there")


def _rotated_names(
    metadata: Metadata, tensors: dict[str, StoredTensor], skip: Callable[[str], bool]
) -> list[str]:
    forward = [name for name in metadata.array(_PREFIX + "weight_names", str) if not skip(name)]
    inverse = metadata.array(_PREFIX + "inverse_weight_names", str, default=[])
    for name in inverse:
        if name != EMBEDDING:
            raise ValueError(
                f"key '{_PREFIX}inverse_weight_names' lists {quoted(name)}; "
                f"expected only '{EMBEDDING}'"
            )
    for name in forward:
        if name != HEAD and not name.endswith(_ROTATABLE):
            raise ValueError(
                f"key '{_PREFIX}weight_names' lists {quoted(name)}, which cannot be rotated"
            )
    for name in forward + inverse:
        if name not in tensors:
            raise ValueError(f"tensor {quoted(name)} is missing, though '{_PREFIX}*' lists it")
    return forward + inverse


def _block_size(metadata: Metadata, widths: dict[int, str]) -> int:
    key = _PREFIX + "block_size"
    size = metadata.integer(key, 1, MAX_WIDTH)
    if size & (size - 1):
        raise ValueError(f"key '{key}' is {size}; expected a power of two")
    for width, name in widths.items():
        if width % size:
            raise ValueError(
                f"key '{key}' is {size}, which does not divide the {width} inputs "
                f"of tensor {quoted(name)}"
            )
    return size


def _signs(metadata: Metadata, widths: dict[int, str]) -> dict[int, Tensor]:
    if metadata.choice(_PREFIX + "sign_mode", ("identity", "explicit")) == "identity":
        return {width: torch.ones(width, dtype=torch.float32, device="cpu") for width in widths}
    listed = metadata.array(_PREFIX + "sign_widths", int)
    values = metadata.array(_PREFIX + "sign_values", int)
    if min(listed, default=1) < 1 or len(set(listed)) != len(listed) or sum(listed) != len(values):
        raise ValueError(
            f"key '{_PREFIX}sign_widths' must hold distinct positive widths that add up to "
            f"the {len(values)} of '{_PREFIX}sign_values'"
        )
    if not set(values) <= {-1, 1}:
        raise ValueError(f"key '{_PREFIX}sign_values' holds a value other than +1 and -1")
    for width, name in widths.items():
        if width not in listed:
            raise ValueError(f"key '{_PREFIX}sign_widths' lacks {width}, for tensor {quoted(name)}")
    vectors = torch.tensor(values, dtype=torch.float32, device="cpu").split(listed)
    return {width: vector.clone() for width, vector in zip(listed, vectors, strict=True)}
