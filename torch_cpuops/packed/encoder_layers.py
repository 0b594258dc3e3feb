"""Makes an `nn.TransformerEncoderLayer` call its packed parts.

In eval mode it would hand their weights to one fused op, which would expand them on every call.
It does so only if `activation_relu_or_gelu` is set, and reads that for nothing else.
"""

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from .module import PackedModule

_FUSED = "activation_relu_or_gelu"
_FUSED_WHEN_DENSE = "_activation_when_dense"


def _on_new_part(layer: nn.Module, name: str, new: nn.Module | None) -> None:
    """As a hook, this follows `quantize`, `dequantize`, loading and a swap by hand alike."""
    if not isinstance(layer, nn.TransformerEncoderLayer):
        return
    parts, own = (layer._modules | {name: new}).values(), vars(layer)
    if any(
        isinstance(m, PackedModule) for part in parts if part is not None for m in part.modules()
    ):
        own.setdefault(_FUSED_WHEN_DENSE, own.get(_FUSED, 0))
        own[_FUSED] = 0
    elif _FUSED_WHEN_DENSE in own:
        own[_FUSED] = own.pop(_FUSED_WHEN_DENSE)


register_module_module_registration_hook(_on_new_part)
