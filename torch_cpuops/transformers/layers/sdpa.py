"""Puts a packed model's attention on `encoder_attention` and `decode_attention`.

transformers finds a layer's attention function by the name in its config. A name of our own would
show in every model that shares the config, and fail the code that looks for "sdpa". So the function
is registered under that name, and passes each layer without our mark on to the stock one.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from ..._core.watching import CodeWatch
from ...attention import decode_attention, encoder_attention, has_plain_shapes, may_replace_sdpa
from ...models import is_slow_in_torch
from ..releases import is_tested_release

_MARK = "cpuops_attention"


class KernelAttention:
    """The mark. Reading one from a pickle registers the function in that process too."""

    def __init__(self) -> None:
        _register()

    def __reduce__(self) -> tuple[Any, ...]:
        return KernelAttention, ()


def install(module: nn.Module) -> None:
    if "config" in vars(module) and hasattr(module, "is_causal"):
        vars(module)[_MARK] = KernelAttention()


def uninstall(module: nn.Module) -> None:
    vars(module).pop(_MARK, None)


@functools.cache
def _register() -> None:
    from transformers import AttentionInterface
    from transformers.integrations import sdpa_attention

    code = CodeWatch(sdpa_attention, "sdpa_attention_forward")
    stock = code.function

    @functools.wraps(stock)
    def attend(module: Any, *args: Any, **kwargs: Any) -> Any:
        # The compile backend finds attention by itself, and each check here would become a guard.
        is_ours = not torch.compiler.is_compiling() and hasattr(module, _MARK) and code.holds()
        out = _on_kernel(module, *args, **kwargs) if is_ours else None
        return stock(module, *args, **kwargs) if out is None else (out, None)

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
        dropout
        or position_bias is not None
        or options.get("softcap") is not None
        or options.get("output_attentions")
        or not (scaling is None or isinstance(scaling, float | int))
        or not (query.dtype is torch.float32 or is_slow_in_torch(query.dtype))
        or not may_replace_sdpa(query, key, value)
        or not has_plain_shapes(query, key, value, attention_mask)
    ):
        return None
    if not (module.is_causal if is_causal is None else is_causal):
        return encoder_attention(query, key, value, attention_mask, scale=scaling)
    # With more keys than queries and no mask, torch lets the first query see only the first key.
    if attention_mask is None and query.size(2) in (1, key.size(2)):
        return decode_attention(query, key, value, scale=scaling).transpose(1, 2).contiguous()
    return None
