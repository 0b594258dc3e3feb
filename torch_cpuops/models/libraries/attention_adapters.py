"""LoRA on a packed `nn.MultiheadAttention`.

peft merges that layer's adapters for each call, and swaps in dense weights for good. Here they run
beside the packed product, and a merge packs the sum.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._core.when_imported import when_imported
from ..._core.wrapping import wrap
from ...packed import PackedMultiheadAttention, PackedTensor


def _extend_peft() -> None:
    from peft.tuners import lora

    for name, ours in (("forward", _forward), ("merge", _merge), ("unmerge", _unmerge)):
        wrap(lora.layer.MultiheadAttention, name, ours)


def _is_packed(layer: Any) -> bool:
    base = layer.get_base_layer()
    return isinstance(base, PackedMultiheadAttention) and bool(base.packed_weights)


def _forward(stock: Callable[..., Any], layer: Any, query: Tensor, *args: Any, **kw: Any) -> Any:
    if not _is_packed(layer) or layer.disable_adapters or layer.merged:
        return stock(layer, query, *args, **kw)
    layer._check_forward_args(query, *args, **kw)

    def adapted(x: Tensor, out: Tensor, outputs: slice) -> Tensor:
        for name in (name for name in layer.active_adapters if name in layer.lora_A):
            down, up = layer.lora_A[name], layer.lora_B[name]
            change = down(x.to(down.weight.dtype)) @ up.weight[outputs].T
            out = (out + layer.scaling[name] * change).to(out.dtype)
        return out

    return layer.base_layer(query, *args, **kw, adapter=adapted)


def _merge(
    stock: Callable[..., Any],
    layer: Any,
    safe_merge: bool = False,
    adapter_names: list[str] | None = None,
) -> None:
    from peft.tuners.tuners_utils import check_adapters_to_merge

    if not _is_packed(layer):
        return stock(layer, safe_merge, adapter_names)
    for name in check_adapters_to_merge(layer, adapter_names):
        if name in layer.lora_A:
            merged = _changed_weight(layer, name, 1)
            layer.get_base_layer().out_proj.merge(safe_merge, [name])
            layer.get_base_layer().in_proj_weight = merged
            layer.merged_adapters.append(name)
    return None


def _unmerge(stock: Callable[..., Any], layer: Any) -> None:
    if not (_is_packed(layer) and layer.merged):
        return stock(layer)
    while layer.merged_adapters:
        if (name := layer.merged_adapters.pop()) in layer.lora_A:
            layer.get_base_layer().in_proj_weight = _changed_weight(layer, name, -1)
    return layer.get_base_layer().out_proj.unmerge()


@torch.no_grad()
def _changed_weight(layer: Any, adapter: str, sign: int) -> PackedTensor:
    """Summed in float32, since half precision would round a small adapter away."""
    weight = layer.get_base_layer().in_proj_weight
    values = weight.contents.expand(0, len(weight), torch.float32)
    values += sign * layer.get_delta_weight(adapter)
    return PackedTensor.parameter(weight.contents.rewritten(values), weight.dtype)


when_imported("peft", _extend_peft)
