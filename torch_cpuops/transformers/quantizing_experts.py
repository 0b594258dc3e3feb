"""Packs transformers' experts modules, whose shared implementations fix what they compute."""

from typing import Any

from torch import Tensor, nn

from ..activations import gelu_and_mul, situ_glu
from ..packed import (
    PackedExperts,
    PackedMatrix,
    is_slightly_changed,
    pack_stack,
    quantize,
    rounded,
    unpack,
)
from .gates import identify_fused
from .probing import failure_means, laboratory, own_tensors, twin
from .replacement import NotEquivalent, is_overridden


def is_experts(module: nn.Module) -> bool:
    """transformers' shared kind, or a model's own, which is only reported."""
    has_stacks = any(weight.dim() == 3 for weight in module.parameters(recurse=False))
    return has_stacks and (hasattr(module, "_apply_gate") or "Experts" in type(module).__name__)


def packed_copy(experts: Any, format: str) -> PackedExperts:
    """Raises a ValueError that says why, if `packed_experts` would compute something else."""
    # The module that defines it shows in its globals, which `functools.wraps` leaves alone.
    scope = getattr(type(experts).forward, "__globals__", {})
    if scope.get("__name__") != "transformers.integrations.moe":
        raise ValueError("it has a forward of its own, which may compute something else")
    if not getattr(experts, "has_gate", True):
        raise ValueError("its experts have no gate")
    if sorted(own_tensors(experts)) != ["down_proj", "gate_up_proj"] or any(
        True for child in experts.children() for _ in child.parameters()
    ):
        raise ValueError("it has other weights than gate_up_proj and down_proj, such as biases")
    if getattr(experts, "has_post_expert_norm", False):
        raise ValueError("it normalizes each expert's result")
    stacks = experts.gate_up_proj, experts.down_proj
    if getattr(experts, "_is_expert_parallel", False) or type(stacks[0]) is not nn.Parameter:
        raise ValueError("its weights are sharded, or quantized already")
    options, is_swapped = _activation_of(experts)
    gate_up, down = (stack.mT if experts.is_transposed else stack for stack in stacks)
    gate, up = gate_up.chunk(2, dim=1)[:: -1 if is_swapped else 1]
    return PackedExperts(
        *(_packed(stack, format) for stack in (gate, up, down)), dtype=down.dtype, **options
    )


def _packed(stack: Tensor, format: str) -> PackedMatrix:
    if any(is_slightly_changed(weight, format) for weight in stack):
        return pack_stack((unpack(rounded(w, format, True)) for w in stack), len(stack), "Q8_0")
    return pack_stack((quantize(weight, format) for weight in stack), len(stack), format)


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
