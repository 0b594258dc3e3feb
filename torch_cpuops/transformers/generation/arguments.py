"""From a model's modules to the arguments of the native decoder (csrc/ops/decoder.cpp).

Each function raises `NotEquivalent` if the decoder would skip somebody's code.
"""

from typing import Any

from torch import Tensor, nn

from ..._core.fusing import is_kind, may_fuse, runs_own_code
from ...graph import NotEquivalent
from ...models import GatedMLP, KernelNorm, TiledLinear, TileValueHeads, installed
from ...packed import PackedExperts, PackedLinear, PackedMLP, PackedTensor, activation_arguments
from ..families import has_stock_method, is_stock
from ..layers import packed_sequences
from ..layers.delta_net import DeltaNet

Arguments = tuple[Any, ...]
Half = tuple[str, Arguments]  # the decoder's method, and what it takes


def layer(module: Any) -> tuple[Half, Half]:
    require_stock(module, "DecoderLayer")
    if module.training and module.gradient_checkpointing:
        raise NotEquivalent("it is training with gradient checkpointing")
    parts = module._modules
    is_linear = getattr(module, "block_type", None) == "linear_attention"
    mixer = _delta_net(parts["linear_attn"]) if is_linear else _attention(parts["self_attn"])
    is_sparse = is_stock(parts["mlp"], "SparseMoeBlock")
    second = _mixture(parts["mlp"]) if is_sparse else ("add_mlp", (_mlp(parts["mlp"]),))
    return (
        (mixer[0], (_norm(parts["input_layernorm"]), *mixer[1])),
        (second[0], (_norm(parts["post_attention_layernorm"]), *second[1])),
    )


def head(model: Any) -> Half:
    return "add_head", (_norm(model.model.norm), _linear(model.lm_head))


def require_stock(module: Any, *roles: str) -> None:
    _require(is_stock(module, *roles) and has_stock_method(module), module)


def _require(is_known: bool, module: Any) -> None:
    if not is_known:
        raise NotEquivalent(f"the plan has nothing for its {type(module).__name__}")
    if not runs_own_code(module, _is_idle_hook):
        raise NotEquivalent(f"a hook or another forward is on its {type(module).__name__}")


def _is_idle_hook(hook: Any) -> bool:
    """These act only on arguments with which a call never reaches the plan."""
    home = getattr(hook, "__module__", None)
    return home in ("transformers.utils.output_capturing", packed_sequences.__name__)


def _parameter(module: Any, name: str) -> Tensor:
    value = module._parameters.get(name)
    if type(value) is not nn.Parameter or not value.is_cpu:
        raise NotEquivalent(f"{name} of its {type(module).__name__} is no plain CPU parameter")
    return value


def _bias(module: Any) -> Tensor | None:
    return None if module.bias is None else _parameter(module, "bias")


def _dense(weight: Tensor, bias: Tensor | None = None) -> Arguments:
    return weight, None, len(weight), bias, "float", None, 0


def _linear(module: Any, tiles_heads: bool = False) -> Arguments:
    is_packed = isinstance(module, PackedLinear)
    _require(is_kind(module, PackedLinear if is_packed else nn.Linear), module)
    if not is_packed:
        return _dense(_parameter(module, "weight"), _bias(module))
    _require(isinstance(module.weight, PackedTensor), module)
    _require(tiles_heads or not module.reorders_input, module)
    return *module.matrix, _bias(module), module.activations, module.signs, module.block_size


def _norm(module: Any, gate_activation: str | None = None) -> Arguments:
    kernel: Any = installed(module)
    is_norm = isinstance(kernel, KernelNorm) and kernel.can_bypass(module)
    _require(is_norm and kernel.form.gate_activation == gate_activation, module)
    eps = getattr(module, kernel.form.eps_attribute)
    return _parameter(module, "weight"), eps, kernel.form.zero_centered


def _attention(module: Any) -> Half:
    _require(is_stock(module, "Attention"), module)
    gated = module.config.model_type.startswith("qwen3_5")
    if module.training and module.attention_dropout:
        raise NotEquivalent("its attention is training with dropout")
    if module.config._attn_implementation != "sdpa" or not module.is_causal:
        raise NotEquivalent("its attention is not causal sdpa")
    parts = module._modules
    projections = (_linear(parts[f"{name}_proj"]) for name in "qkvo")
    norms = (_norm(parts[name]) if name in parts else None for name in ("q_norm", "k_norm"))
    return "add_attention", (*projections, *norms, module.head_dim, module.scaling, gated)


def _delta_net(module: Any) -> Half:
    _require(is_stock(module, "GatedDeltaNet") and isinstance(installed(module), DeltaNet), module)
    parts = module._modules
    conv, out = parts["conv1d"], parts["out_proj"]
    _require(type(conv) is nn.Conv1d and conv.bias is None and module.activation == "silu", conv)
    tiles_heads = type(out) is nn.Sequential and [*map(type, out)][:-1] == [TileValueHeads]
    if tiles_heads:
        _require(may_fuse(out) and out[0].key_heads == module.num_k_heads, out)
        out = out[1]
    elif tiles_heads := isinstance(out, TiledLinear):
        _require(out.key_heads == module.num_k_heads, out)
    norm_weight, eps, zero_centered = _norm(parts["norm"], "silu")
    _require(not zero_centered, parts["norm"])
    return "add_delta_net", (
        *(_linear(parts[f"in_proj_{name}"]) for name in ("qkv", "z", "a", "b")),
        _linear(out, tiles_heads),
        *(_parameter(conv, "weight"), _parameter(module, "A_log"), _parameter(module, "dt_bias")),
        *(
            norm_weight,
            eps,
            (module.num_v_heads, module.head_k_dim, module.head_v_dim),
            tiles_heads,
        ),
    )


def _mlp(module: Any) -> Arguments:
    if is_kind(module, PackedMLP):
        activation = activation_arguments(module.activation)
    else:
        gated = installed(module)
        is_gated = isinstance(gated, GatedMLP) and is_stock(module, "MLP")
        activation = gated.curve if is_gated and gated.can_bypass(module) else None
    _require(activation is not None, module)
    return *(
        _linear(module._modules[f"{name}_proj"]) for name in ("gate", "up", "down")
    ), activation


def _mixture(module: Any) -> Half:
    require_stock(module, "SparseMoeBlock")
    parts = module._modules
    router, experts, shared = parts["gate"], parts["experts"], None
    require_stock(router, "TopKRouter")
    _require(is_kind(experts, PackedExperts), experts)
    if "shared_expert" in parts:
        shared = _mlp(parts["shared_expert"]), _linear(parts["shared_expert_gate"])
    name = "gelu_none" if experts.activation == "gelu" else experts.activation
    return "add_mixture", (
        _dense(_parameter(router, "weight")),
        *(router.top_k, getattr(router, "norm_topk_prob", True)),
        *(tuple(stack) for stack in experts.stacks),
        *((name, experts.beta, experts.linear_beta), experts.activations, shared),
    )
