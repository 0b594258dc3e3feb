"""Qwen3.5, in which most layers are delta nets, from llama.cpp's converter or from Ollama's."""

from typing import Any

import torch
from torch import Tensor

from ...models import grouped_order
from ..keys import Row, Settings, Source, integer, neutral
from ..rope import PARTIAL_ROTARY, ROPE
from ..settings import (
    DENSE_MLP,
    HEAD_SIZE,
    KV_HEADS_KEY,
    LISTED_KV_HEADS,
    MAX_HEAD_SIZE,
    MAX_HEADS,
    MAX_LAYERS,
    MAX_WIDTH,
    RMS_NORM,
    SIZES,
)
from .common import FUSED_QKV, LAYER_NAMES, PLUS_ONE, Architecture, Change, without_channel_axis

_RECURRENT, _INTERVAL = "attention.recurrent_layers", "full_attention_interval"
_KEY_HEADS, _VALUE_HEADS, _VALUE_WIDTH = "ssm.group_count", "ssm.time_step_rank", "ssm.inner_size"
_SECTIONS = "rope.dimension_sections"


def _read_layer_types(file: Source, settings: Settings) -> Settings:
    layers = settings["num_hidden_layers"]
    if file.get(_RECURRENT) is not None:
        recurrent = [bool(flag) for flag in file.per_layer(_RECURRENT, layers)]
    elif isinstance(file.get(KV_HEADS_KEY), list):
        recurrent = [heads == 0 for heads in file.per_layer(KV_HEADS_KEY, layers)]
    else:
        recurrent = _all_but_each(file.integer(_INTERVAL, 1, MAX_LAYERS, default=4), layers)
    return {"layer_types": ["linear_attention" if each else "full_attention" for each in recurrent]}


def _write_layer_types(config: Any) -> dict[str, Any]:
    recurrent = [kind == "linear_attention" for kind in config.layer_types]
    interval = [*recurrent, False].index(False) + 1
    is_regular = recurrent == _all_but_each(interval, len(recurrent))
    return {_INTERVAL: interval} if is_regular else {_RECURRENT: recurrent}


def _all_but_each(interval: int, layers: int) -> list[bool]:
    return [(layer + 1) % interval != 0 for layer in range(layers)]


def _read_sections(file: Source, settings: Settings) -> Settings:
    key = file.key(_SECTIONS)
    sections = [section for section in file.metadata.array(key, int) if section]
    if len(sections) != 3 or not all(0 < section <= MAX_HEAD_SIZE for section in sections):
        raise ValueError(f"key '{key}' must hold three sections of 1 to {MAX_HEAD_SIZE}")
    mrope = {"mrope_section": sections, "mrope_interleaved": True}
    return {"rope_parameters": settings["rope_parameters"] | mrope}


def _write_sections(config: Any) -> dict[str, Any]:
    return {_SECTIONS: [*config.rope_parameters.get("mrope_section", (11, 11, 10)), 0]}


def _read_value_size(file: Source, settings: Settings) -> Settings:
    heads, width = settings["linear_num_value_heads"], file.integer(_VALUE_WIDTH, 1, MAX_WIDTH)
    file.check_divides(_KEY_HEADS, settings["linear_num_key_heads"], _VALUE_HEADS, heads)
    file.check_divides(_VALUE_HEADS, heads, _VALUE_WIDTH, width)
    return {"linear_value_head_dim": width // heads}


def _write_value_size(config: Any) -> dict[str, Any]:
    return {_VALUE_WIDTH: config.linear_num_value_heads * config.linear_value_head_dim}


def _heads(config: Any) -> tuple[int, int]:
    return config.linear_num_key_heads, config.linear_num_value_heads


def _head_order(config: Any) -> Tensor:
    return grouped_order(*_heads(config))


def _value_order(config: Any) -> Tensor:
    return grouped_order(*_heads(config), config.linear_value_head_dim)


def _qkv_order(config: Any) -> Tensor:
    first_value = 2 * config.linear_num_key_heads * config.linear_key_head_dim
    return torch.cat([torch.arange(first_value), first_value + _value_order(config)])


def _log_decay(values: Tensor) -> Tensor:
    if (values > 0).any():
        raise ValueError("holds a positive value; expected -exp(A_log)")
    return values.neg().log()


_ZERO_CENTERED_NORMS = ("output", "attn", "post_attention", "attn_q", "attn_k")

HYBRID = (
    *SIZES,
    Row((_RECURRENT, _INTERVAL), _read_layer_types, _write_layer_types),
    *(LISTED_KV_HEADS, HEAD_SIZE, RMS_NORM, ROPE, PARTIAL_ROTARY),
    Row((_SECTIONS,), _read_sections, _write_sections),
    neutral({"ssm.v_head_reordered": (True,)}),
    integer(_KEY_HEADS, "linear_num_key_heads", MAX_HEADS),
    integer(_VALUE_HEADS, "linear_num_value_heads", MAX_HEADS),
    integer("ssm.state_size", "linear_key_head_dim", MAX_HEAD_SIZE),
    Row((_VALUE_WIDTH,), _read_value_size, _write_value_size),
    integer("ssm.conv_kernel", "linear_conv_kernel_dim", MAX_HEAD_SIZE),
)

ARCHITECTURE = Architecture(
    name="qwen35",
    model_type="qwen3_5_text",
    keys=(*HYBRID, DENSE_MLP),
    layer_names={
        **LAYER_NAMES,
        "post_attention_layernorm.weight": "post_attention_norm.weight",
        "linear_attn.in_proj_qkv.weight": "attn_qkv.weight",
        "linear_attn.in_proj_z.weight": "attn_gate.weight",
        "linear_attn.in_proj_a.weight": "ssm_alpha.weight",
        "linear_attn.in_proj_b.weight": "ssm_beta.weight",
        "linear_attn.conv1d.weight": "ssm_conv1d.weight",
        "linear_attn.dt_bias": "ssm_dt.bias",
        "linear_attn.A_log": "ssm_a",
        "linear_attn.norm.weight": "ssm_norm.weight",
        "linear_attn.out_proj.weight": "ssm_out.weight",
    },
    views={"linear_attn.conv1d.weight": without_channel_axis},
    merged={
        **FUSED_QKV,
        "attn_qkv_gate.weight": ("attn_qkv.weight", "attn_gate.weight"),
        "ssm_beta_alpha.weight": ("ssm_beta.weight", "ssm_alpha.weight"),
        "ssm_dt": ("ssm_dt.bias",),
    },
    row_orders={
        "attn_qkv.weight": _qkv_order,
        "ssm_conv1d.weight": _qkv_order,
        "attn_gate.weight": _value_order,
        "ssm_alpha.weight": _head_order,
        "ssm_beta.weight": _head_order,
        "ssm_dt.bias": _head_order,
        "ssm_a": _head_order,
    },
    value_changes={
        **{f"{name}_norm.weight": PLUS_ONE for name in _ZERO_CENTERED_NORMS},
        "ssm_a": Change(_log_decay, lambda logs: -logs.exp()),
    },
    tiled_inputs={"ssm_out.weight": _heads},
    skipped_prefixes=("v.", "mtp."),
)
