"""Packs transformers' experts modules, whose shared implementations fix what they compute."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..._core.fusing import may_fuse
from ..._core.watching import CodeWatch
from ...graph import NotEquivalent, failure_means, laboratory
from ...models import identify_curve, is_overridden, own_tensors, twin
from ...packed import DenseExperts, Kind, PackedExperts, PackedTensor, register


@register
class ExpertsKind(Kind):
    packed = PackedExperts

    def recognises(self, layer: nn.Module) -> bool:
        """transformers' shared kind, or a model's own, which is only reported."""
        is_named = hasattr(layer, "_apply_gate") or "Experts" in type(layer).__name__
        return is_named and any(weight.dim() == 3 for weight in layer.parameters(recurse=False))

    def weight_names(self, layer: Any) -> Sequence[str]:
        matrices = _layout(layer).names
        return [
            *matrices,
            *(f"{name}_bias" for name in matrices if getattr(layer, "has_bias", False)),
        ]

    def examine(self, layer: Any) -> dict[str, Any]:
        # The module that defines it shows in its globals, which `functools.wraps` leaves alone.
        scope = getattr(type(layer).forward, "__globals__", {})
        if scope.get("__name__") != "transformers.integrations.moe":
            raise ValueError("it has a forward of its own, which may compute something else")
        if not may_fuse(layer, for_good=True):
            raise ValueError("its activation has hooks or a replaced forward, which would be lost")
        watches = [CodeWatch(type(part), "forward") for part in layer.children()]
        watches += [CodeWatch(type(layer), "_apply_gate")] if _layout(layer).has_gate else []
        if intruder := next((each.intruder for each in watches if each.intruder), None):
            raise ValueError(f"other code has replaced {intruder}, which would be lost")
        names = self.weight_names(layer)
        if set(own_tensors(layer)) != set(names) or any(
            True for child in layer.children() for _ in child.parameters()
        ):
            raise ValueError(f"it has other weights than {', '.join(names)}")
        if getattr(layer, "has_post_expert_norm", False):
            raise ValueError("it normalizes each expert's result")
        is_plain = all(type(getattr(layer, name)) is nn.Parameter for name in names)
        if getattr(layer, "_is_expert_parallel", False) or not is_plain:
            raise ValueError("its weights are sharded, or quantized already")
        settings, is_swapped = _activation_of(layer)
        return settings | {"is_swapped": is_swapped}

    def matrices(self, layer: Any) -> dict[str, Any]:
        parts = _layout(layer).parts(*(getattr(layer, x) for x in self.weight_names(layer)[:2]))
        return {f"{part}_weight": stack for part, stack in parts.items()}

    def renamed(self, layer: Any) -> dict[str, Tensor]:
        biases = [getattr(layer, name) for name in self.weight_names(layer)[2:]]
        parts = _layout(layer).parts(*biases) if biases else {}
        return {f"{part}_bias": bias for part, bias in parts.items()}

    def build(self, layer: Any, weights: dict[str, PackedTensor], **settings: Any) -> nn.Module:
        is_swapped = settings.pop("is_swapped", None)  # A saved folder no longer says.
        parts = ("up", "gate") if is_swapped else ("gate", "up")
        biases = {name: getattr(layer, name, bias) for name, bias in self.renamed(layer).items()}
        for ours, theirs in zip(("gate", "up", "down"), (*parts, "down"), strict=True):
            weight = weights.get(f"{theirs}_weight")
            settings[ours] = None if weight is None else weight.matrix
            settings[f"{ours}_bias"] = biases.get(f"{theirs}_bias")
        experts = PackedExperts(dtype=weights["down_weight"].dtype, **settings)
        experts.dense_layout = None if is_swapped is None else _layout(layer, is_swapped)
        return experts

    def restore(self, layer: Any) -> None:
        return None


def _layout(experts: Any, is_swapped: bool = False) -> DenseExperts:
    """As its class declares. `_activation_of` proves the order of gate and up."""
    is_interleaved = not getattr(experts, "is_concatenated", True)
    is_transposed = getattr(experts, "is_transposed", False)
    return DenseExperts(
        getattr(experts, "has_gate", True), is_transposed, is_interleaved, is_swapped
    )


def _activation_of(experts: Any) -> tuple[dict[str, Any], bool]:
    stock, layout = twin(experts), _layout(experts)

    def gated(first: Tensor, second: Tensor) -> Tensor:
        if not layout.has_gate:
            return stock.act_fn(first.clone()) * second
        both = torch.stack([first, second], -1 if layout.is_interleaved else -2)
        return stock._apply_gate(both.flatten(-2))

    try:
        with (
            laboratory(),
            failure_means("its activation depends on more than the projected tokens"),
        ):
            found = identify_curve(gated)
    except NotEquivalent as reason:
        raise ValueError(str(reason)) from None
    # Only an activation with a gate takes clamps.
    is_known = found is not None and (layout.has_gate or "alpha" not in found[0])
    if found is None or not is_known or is_overridden(experts, "_apply_gate"):
        raise ValueError("its activation has the values of none that packed experts compute")
    return found
