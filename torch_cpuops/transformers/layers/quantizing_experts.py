"""Packs transformers' experts modules, whose shared implementations fix what they compute."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from ..._core.fusing import may_fuse
from ...activations import gelu_and_mul, situ_glu
from ...graph import NotEquivalent, failure_means, identify_fused, laboratory
from ...models import is_overridden, own_tensors, twin
from ...packed import Kind, PackedExperts, PackedTensor, register


@register
class ExpertsKind(Kind):
    packed = PackedExperts

    def recognises(self, layer: nn.Module) -> bool:
        """transformers' shared kind, or a model's own, which is only reported."""
        is_named = hasattr(layer, "_apply_gate") or "Experts" in type(layer).__name__
        return is_named and any(weight.dim() == 3 for weight in layer.parameters(recurse=False))

    def weight_names(self, layer: Any) -> Sequence[str]:
        return "gate_up_proj", "down_proj"

    def examine(self, layer: Any) -> dict[str, Any]:
        # The module that defines it shows in its globals, which `functools.wraps` leaves alone.
        scope = getattr(type(layer).forward, "__globals__", {})
        if scope.get("__name__") != "transformers.integrations.moe":
            raise ValueError("it has a forward of its own, which may compute something else")
        if not may_fuse(layer, for_good=True):
            raise ValueError("its activation has hooks or a replaced forward, which would be lost")
        if not getattr(layer, "has_gate", True):
            raise ValueError("its experts have no gate")
        if sorted(own_tensors(layer)) != ["down_proj", "gate_up_proj"] or any(
            True for child in layer.children() for _ in child.parameters()
        ):
            raise ValueError("it has other weights than gate_up_proj and down_proj, such as biases")
        if getattr(layer, "has_post_expert_norm", False):
            raise ValueError("it normalizes each expert's result")
        is_plain = type(layer.gate_up_proj) is nn.Parameter
        if getattr(layer, "_is_expert_parallel", False) or not is_plain:
            raise ValueError("its weights are sharded, or quantized already")
        settings, is_swapped = _activation_of(layer)
        return settings | {"is_swapped": is_swapped}

    def matrices(self, layer: Any) -> dict[str, Any]:
        stacks = layer.gate_up_proj, layer.down_proj
        gate_up, down = (stack.mT if layer.is_transposed else stack for stack in stacks)
        return dict(zip(PackedExperts.weight_prefixes, (*gate_up.chunk(2, 1), down), strict=True))

    def build(self, layer: Any, weights: dict[str, PackedTensor], **settings: Any) -> nn.Module:
        gate, up, down = weights.values()
        if settings.pop("is_swapped", False):
            gate, up = up, gate
        return PackedExperts(gate.matrix, up.matrix, down.matrix, dtype=down.dtype, **settings)

    def restore(self, layer: Any) -> None:
        return None


def _activation_of(experts: Any) -> tuple[dict[str, Any], bool]:
    try:
        with laboratory(), failure_means("its gate depends on more than the projected tokens"):
            found = identify_fused(twin(experts)._apply_gate)
    except NotEquivalent as reason:
        raise ValueError(str(reason)) from None
    if found is None or is_overridden(experts, "_apply_gate"):
        raise ValueError("its gate is not plain SwiGLU, GeGLU or SiTU")
    function, keywords = found.function.func, found.function.keywords
    if function is gelu_and_mul:
        return {"activation": f"gelu_{keywords['approximate']}"}, found.swapped
    return {"activation": "situ" if function is situ_glu else "silu", **keywords}, found.swapped
