"""Puts the attention of a packed model's encoder on `encoder_attention`.

transformers finds a layer's attention function by the name in its config. A name of our own would
show in every model that shares the config, and fail the code that looks for "sdpa". So the function
is registered under that name, and passes each layer without our mark on to the stock one.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from ...attention import encoder_attention, may_replace_sdpa
from ...models import is_slow_in_torch
from ..releases import is_tested_release, loaded_release

_MARK = "cpuops_attention"


class KernelAttention:
    """The mark. Reading one from a pickle registers the function in that process too."""

    def __init__(self) -> None:
        _register()

    def __reduce__(self) -> tuple[Any, ...]:
        return KernelAttention, ()


def install(model: nn.Module) -> None:
    if loaded_release() is None:
        return
    for module in model.modules():
        if "config" in vars(module) and not getattr(module, "is_causal", True):
            vars(module)[_MARK] = KernelAttention()


def uninstall(module: nn.Module) -> None:
    vars(module).pop(_MARK, None)


@functools.cache
def _register() -> None:
    from transformers import AttentionInterface
    from transformers.integrations.sdpa_attention import sdpa_attention_forward as stock

    @functools.wraps(stock)
    def attend(module: Any, *args: Any, **kwargs: Any) -> Any:
        if hasattr(module, _MARK) and (out := _on_kernel(module, *args, **kwargs)) is not None:
            return out, None
        return stock(module, *args, **kwargs)

    # Another release's function may take options that change its result.
    if is_tested_release() and AttentionInterface()["sdpa"] is stock:
        AttentionInterface.register("sdpa", attend)


def _on_kernel(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    **options: Any,
) -> Tensor | None:
    """Takes the stock function's arguments. None if the call is for that one."""
    if (
        (module.is_causal if is_causal is None else is_causal)
        or dropout
        or position_bias is not None
        or options.get("softcap") is not None
        or options.get("output_attentions")
        or not (scaling is None or isinstance(scaling, float | int))
        or not _is_faster(query, key, value)
        or not _fits(query, key, value, attention_mask)
    ):
        return None
    return encoder_attention(query, key, value, attention_mask, scale=scaling)


def _is_faster(q: Tensor, k: Tensor, v: Tensor) -> bool:
    return (q.dtype is torch.float32 or is_slow_in_torch(q.dtype)) and may_replace_sdpa(q, k, v)


def _fits(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> bool:
    """PyTorch also broadcasts, takes other ranks, and adds a float mask to the scores."""
    if q.is_nested or not q.dim() == k.dim() == v.dim() == 4:
        return False
    (batch, heads, _, _), (key_batch, key_heads, positions, _) = q.shape, k.shape
    if batch != key_batch or heads % key_heads or v.shape[:3] != k.shape[:3]:
        return False
    if mask is None:
        return True
    return mask.dtype is torch.bool and mask.dim() == 4 and mask.size(3) == positions
