"""Packed sequences: one row of tokens, cut at `cu_seq_lens_q` or wherever `seq_idx` changes.

The delta-net layers take the boundaries as they are. On a CPU the attention layers between them do
not: they keep sequences apart only where `position_ids` restart, with no padding mask and no cache.
The text model's replacement arranges that, so that no sequence reads its neighbour unnoticed.
"""

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...models import PackedRow, Replacement, install, installed, is_overridden

# The keyword by which the text model tells its layers that it keeps the sequences apart.
SEPARATED = "cpuops_separated"
_TOKEN_AXES = {"input_ids": 1, "inputs_embeds": 1, "position_ids": -1}
_ROW = PackedRow("seq_idx", ("cu_seq_lens_q", "cu_seq_lens_k"), _TOKEN_AXES)


class PackedSequences(Replacement):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self.module()
        if (separated := _separated(module, args, kwargs)) is None:
            return self.stock(*args, **kwargs)
        by_default = getattr(getattr(module, "config", None), "output_attentions", False)
        if separated.get("output_attentions") or by_default:  # These maps are of the whole row.
            return self.stock(**separated)
        return _ROW.run_in_groups(self.stock, separated)


def allow_around(model: nn.Module, layer_name: str) -> None:
    """Prepares the innermost text model around a delta-net layer: the one that builds the masks."""
    while layer_name:
        layer_name = layer_name.rpartition(".")[0]
        parent = model.get_submodule(layer_name)
        if _TOKEN_AXES.keys() <= set(_argument_names(parent)):
            allow_in(parent)
            return


def allow_in(text_model: nn.Module) -> None:
    if installed(text_model) is None and not is_overridden(text_model):
        install(PackedSequences(text_model, "packed sequences"))


def boundaries_of(kwargs: dict[str, Any]) -> Tensor | None:
    cu_seqlens, seq_idx = kwargs.get("cu_seq_lens_q"), kwargs.get("seq_idx")
    if cu_seqlens is not None:
        if not isinstance(cu_seqlens, Tensor):
            raise TypeError(f"cu_seq_lens_q must be a tensor, got {type(cu_seqlens).__name__}")
        if cu_seqlens.dim() != 1 or len(cu_seqlens) < 2:
            shape = list(cu_seqlens.shape)
            raise ValueError(f"cu_seq_lens_q must have shape [sequences + 1], got {shape}")
        return cu_seqlens
    if seq_idx is None:
        return None
    if seq_idx.dim() != 2 or seq_idx.size(0) != 1:
        raise ValueError(f"seq_idx must have shape [1, tokens], got {list(seq_idx.shape)}")
    lengths = torch.unique_consecutive(seq_idx[0], return_counts=True)[1]
    torch._check(lengths.size(0) >= 1)
    return F.pad(lengths.cumsum(0), (1, 0))


def _argument_names(module: nn.Module) -> list[str]:
    return list(inspect.signature(type(module).forward).parameters)[1:]


def _separated(
    model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, Any] | None:
    cu_seqlens = boundaries_of(kwargs)
    if cu_seqlens is None or not cu_seqlens.is_cpu:
        return None
    if args:
        kwargs = {**dict(zip(_argument_names(model), args, strict=False)), **kwargs}
    tokens = (
        kwargs.get("input_ids") if kwargs.get("inputs_embeds") is None else kwargs["inputs_embeds"]
    )
    if tokens is None or not tokens.is_cpu or kwargs.get("cache") is not None:
        return None  # for the model or its layers to accept or refuse

    index = torch.arange(tokens.size(1), device=tokens.device)
    seq_idx = torch.searchsorted(cu_seqlens[1:-1].contiguous(), index, right=True)
    positions = (index - cu_seqlens[seq_idx])[None]
    kwargs = {**kwargs, "cu_seq_lens_q": cu_seqlens, "seq_idx": seq_idx[None].int()}
    kwargs |= {"use_cache": bool(kwargs.get("use_cache")), SEPARATED: True}

    mask = kwargs.get("attention_mask")
    if mask is not None:
        if not isinstance(mask, Tensor) or mask.dim() != 2:
            raise ValueError("packed sequences get their own mask: pass no attention_mask")
        _require(mask.all(), "packed sequences cannot be padded: pass no attention_mask")
        kwargs["attention_mask"] = None
    if kwargs.get("position_ids") is None:
        kwargs["position_ids"] = positions
    else:
        _require_restarts(kwargs["position_ids"], positions)
    return kwargs


def _require_restarts(position_ids: Tensor, expected: Tensor) -> None:
    message = "position_ids must restart exactly where the packed sequences do, or be left out"
    # Multimodal models stack the text positions on three spatial ones.
    text = position_ids[0] if position_ids.dim() == 3 and len(position_ids) == 4 else position_ids
    if text.shape != expected.shape:
        raise ValueError(
            f"{message}; got shape {list(position_ids.shape)}. With images, pass them as "
            "[4, 1, tokens]: the text's positions, then the three spatial ones"
        )
    _require(((text.diff() == 1) == (expected.diff() == 1)).all(), message)


def _require(condition: Tensor, message: str) -> None:
    if torch.compiler.is_compiling():
        torch._assert_async(condition, message)
    elif not condition:
        raise ValueError(message)
