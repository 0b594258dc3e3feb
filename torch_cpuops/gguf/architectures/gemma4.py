"""Gemma 4's text model. Its sizes have shared keys and an embedding for each layer, or experts."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..keys import Row, Settings, SettingTensor, Source, fixed, integer, neutral
from ..rope import checked_factors
from ..settings import HEADS_KEY, KV_HEADS_KEY, MAX_HEAD_SIZE, MAX_HEADS, MAX_LAYERS, MAX_WIDTH
from .common import FUSED_QKV, OUTER_NAMES, Architecture
from .gemma3 import GEMMA, GEMMA_NAMES
from .mixture import EXPERT_WIDTH, MERGED_STACKS, STACK_NAMES, halves, routing
from .windows import FULL, PATTERN_KEY, SLIDING, windows

_SHARED, _MLP, _FACTORS = "attention.shared_kv_layers", "feed_forward_length", "rope_freqs.weight"
_PER_LAYER = "embedding_length_per_layer_input"
_FULL_SIZES = "attention.key_length", "attention.value_length", "rope.dimension_count"
_SIZES = {FULL: _FULL_SIZES, SLIDING: tuple(f"{key}_swa" for key in _FULL_SIZES)}
_EXPERTS = (*routing(used_field="top_k_experts"), EXPERT_WIDTH)
_STILL = 1e30  # the factor of a pair that does not turn


def _own_layers(settings: Settings) -> int:
    return settings["num_hidden_layers"] - settings["num_kv_shared_layers"]


def _read_sharing(file: Source, settings: Settings) -> Settings:
    kinds, own = settings["layer_types"], _own_layers(settings)
    if kinds[-1] != FULL or SLIDING not in kinds:
        raise ValueError(f"key '{file.key(PATTERN_KEY)}' must give windows, but not the last layer")
    if own < len(kinds) and (own < 2 or kinds[own - 2 : own] != [SLIDING, FULL]):
        raise ValueError(
            f"key '{file.key(_SHARED)}' is {len(kinds) - own}, but those layers do not follow "
            "one with a window and one without"
        )
    first_full = f"blk.{kinds.index(FULL)}"
    return {
        "attention_k_eq_v": not any(
            f"{first_full}.attn_{name}.weight" in file.tensors for name in ("v", "qkv")
        ),
        "vocab_size_per_layer_input": settings["vocab_size"],
    }


def _read_heads(file: Source, settings: Settings) -> Settings:
    if _FACTORS not in file.tensors:
        raise ValueError(f"tensor '{_FACTORS}' is missing")
    kinds, by_kind = settings["layer_types"], {}
    counts = file.each_layer(KV_HEADS_KEY, len(kinds), MAX_HEADS)
    for kind, (size_key, *repeats) in _SIZES.items():
        size = file.integer(size_key, 2, MAX_HEAD_SIZE)
        for key in repeats:
            file.integer(key, size, size)
        count, *others = {n for n, its_kind in zip(counts, kinds, strict=True) if its_kind == kind}
        if others:
            raise ValueError(f"key '{file.key(KV_HEADS_KEY)}' differs between layers of one kind")
        file.check_divides(KV_HEADS_KEY, count, HEADS_KEY, settings["num_attention_heads"])
        by_kind[kind] = {"head_dim": size, "num_key_value_heads": count}
    full_layers = {index: by_kind[FULL] for index, kind in enumerate(kinds) if kind == FULL}
    return by_kind[SLIDING] | {"per_layer_config": full_layers}


def _write_heads(config: Any) -> dict[str, Any]:
    layers = config.per_layer_config
    sizes = {key: layers[kind].head_dim for kind in set(config.layer_types) for key in _SIZES[kind]}
    counts = [layers[index].num_key_value_heads for index in range(config.num_hidden_layers)]
    return dict(sorted(sizes.items())) | {KV_HEADS_KEY: counts}


def _widths(width: int, is_double: bool, layers: int, shared: int) -> list[int]:
    return (layers - shared) * [width] + shared * [2 * width if is_double else width]


def _read_mlp(file: Source, settings: Settings) -> Settings:
    layers, shared = settings["num_hidden_layers"], settings["num_kv_shared_layers"]
    widths = file.each_layer(_MLP, layers, MAX_WIDTH)
    is_double = widths[-1] != widths[0]
    if widths != _widths(widths[0], is_double, layers, shared):
        raise ValueError(f"key '{file.key(_MLP)}' may only double, in the layers that share keys")
    return {"intermediate_size": widths[0], "use_double_wide_mlp": is_double}


def _write_mlp(config: Any) -> dict[str, Any]:
    layers = config.num_hidden_layers, config.num_kv_shared_layers
    return {_MLP: _widths(config.intermediate_size, config.use_double_wide_mlp, *layers)}


def _read_experts(file: Source, settings: Settings) -> Settings:
    if not file.get("expert_count"):
        return {}
    for row in _EXPERTS:
        settings = settings | row.read(file, settings)
    return settings | {"enable_moe_block": True}


def _write_experts(config: Any) -> dict[str, Any]:
    rows = _EXPERTS if config.enable_moe_block else ()
    return {key: value for row in rows for key, value in row.write(config).items()}


def _with_still_pairs(settings: Settings, name: str, factors: Tensor) -> Settings:
    pairs = settings["per_layer_config"][settings["num_hidden_layers"] - 1]["head_dim"] // 2
    turning = int((checked_factors(name, factors, pairs) == 1).sum())
    if (factors[turning:] < _STILL / 2).any():
        raise ValueError(f"tensor '{name}' must hold ones, and then factors that stop their pairs")
    share = {"rope_type": "proportional", "partial_rotary_factor": turning / pairs}
    if int(turning / pairs * pairs) != turning:  # transformers rounds this product down.
        share["partial_rotary_factor"] = (turning + 0.5) / pairs
    ropes = settings["rope_parameters"]
    return settings | {"rope_parameters": ropes | {FULL: ropes[FULL] | share}}


def _still_pairs(config: Any) -> Tensor:
    pairs = config.per_layer_config[FULL].head_dim // 2
    turning = int(config.rope_parameters[FULL].get("partial_rotary_factor", 1) * pairs)
    return torch.tensor(turning * [1.0] + (pairs - turning) * [_STILL])


def _unread_keys(settings: Settings) -> tuple[str, ...]:
    shared = range(_own_layers(settings), settings["num_hidden_layers"])
    return tuple(f"blk.{layer}.attn_{name}." for layer in shared for name in ("k", "v", "k_norm"))


_DENSE = (
    *GEMMA,
    neutral({"rope.scaling.factor": (0, 1)}),
    windows(period=None),
    integer(_SHARED, "num_kv_shared_layers", MAX_LAYERS, default=0, low=0),
    Row((), _read_sharing),
    Row((KV_HEADS_KEY, *_SIZES[FULL], *_SIZES[SLIDING]), _read_heads, _write_heads),
    Row((_MLP,), _read_mlp, _write_mlp),
)

ARCHITECTURE = Architecture(
    name="gemma4",
    model_type="gemma4_text",
    keys=(
        *_DENSE,
        integer(_PER_LAYER, "hidden_size_per_layer_input", MAX_WIDTH, low=0),
        Row(tuple(key for row in _EXPERTS for key in row.names), _read_experts, _write_experts),
    ),
    outer_names={
        **OUTER_NAMES,
        "model.embed_tokens_per_layer.weight": "per_layer_token_embd.weight",
        "model.per_layer_model_projection.weight": "per_layer_model_proj.weight",
        "model.per_layer_projection_norm.weight": "per_layer_proj_norm.weight",
    },
    layer_names={
        **GEMMA_NAMES,
        "layer_scalar": "layer_output_scale.weight",
        "per_layer_input_gate.weight": "inp_gate.weight",
        "per_layer_projection.weight": "proj.weight",
        "post_per_layer_input_norm.weight": "post_norm.weight",
        **{name.removeprefix("mlp."): tensor for name, tensor in STACK_NAMES.items()},
        "router.proj.weight": "ffn_gate_inp.weight",
        "router.scale": "ffn_gate_inp.scale",
        "router.per_expert_scale": "ffn_down_exps.scale",
        "pre_feedforward_layernorm_2.weight": "pre_ffw_norm_2.weight",
        "post_feedforward_layernorm_1.weight": "post_ffw_norm_1.weight",
        "post_feedforward_layernorm_2.weight": "post_ffw_norm_2.weight",
    },
    views={"experts.gate_up_proj": halves},
    merged={**FUSED_QKV, **MERGED_STACKS},
    setting_tensors={_FACTORS: SettingTensor(_with_still_pairs, _still_pairs)},
    unused_tensors=_unread_keys,
    expert_curve={"activation": "gelu_tanh"},
    # For text, `is_causal` says the first; a tensor's shape says the second.
    unused_fields=("use_bidirectional_attention", "vocab_size_per_layer_input"),
)
# It has no embedding for each layer and no experts. Its file is read as any Gemma 4's.
UNIFIED = replace(
    ARCHITECTURE,
    model_type="gemma4_unified_text",
    applies=lambda file: False,
    keys=(*_DENSE, fixed()._replace(write=lambda config: {_PER_LAYER: 0})),
)
