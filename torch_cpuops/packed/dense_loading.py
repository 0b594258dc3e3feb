"""Lets a layer that one format leaves dense load the state dict of a format that packed it."""

from typing import Any

import torch
from torch import nn

from .contents import Contents
from .formats import R8
from .kinds import KINDS, kind_of_dense
from .module import zero_matrix
from .state_dicts import STATE_KEYS, stored_contents
from .subclasses import recast
from .weight import PackedTensor


def accept_blocks(layer: nn.Module) -> None:
    hooks: Any = layer._load_state_dict_pre_hooks
    if not any(wrapped.hook is expand_blocks for wrapped in hooks.values()):
        layer.register_load_state_dict_pre_hook(expand_blocks)


def expand_blocks(layer: Any, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
    """Pickles name this."""
    *_, error_msgs = rest
    if (kind := kind_of_dense(layer, KINDS)) is None:  # It has been packed since.
        return
    starts = {name: prefix + kind.key_prefix(name) for name in kind.matrices(layer)}
    if not all(f"{start}blocks" in state_dict for start in starts.values()):
        return
    olds = {name: getattr(layer, name) for name in kind.weight_names(layer)}
    weights = {n: torch.empty(old.shape, dtype=old.dtype, device="cpu") for n, old in olds.items()}
    views: dict[str, Any] = kind.matrices(recast(layer, type(layer), weights))
    for name, view in views.items():
        entries = {key: state_dict.pop(starts[name] + key, None) for key in STATE_KEYS}
        like = Contents(*zero_matrix(view.shape[0], view.shape[1], R8, "meta"))
        try:
            contents = stored_contents(like, entries, assign=True)
        except (TypeError, ValueError) as error:
            error_msgs.append(f"{starts[name]}blocks: {error}")
            return
        view.copy_(PackedTensor.parameter(contents, view.dtype))
    state_dict.update({prefix + name: weight for name, weight in weights.items()})
