"""Qwen3.5, in which most layers are delta nets, from llama.cpp's converter or from Ollama's."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from ..metadata import Metadata
from ..rope import partial_rotary_parameters
from ..settings import (
    MAX_HEAD_SIZE,
    MAX_HEADS,
    MAX_LAYERS,
    MAX_WIDTH,
    check_divides,
    transformer_settings,
)
from ..value_heads import grouped_order
from .common import FUSED_QKV, LAYER_NAMES, Architecture

_KV_HEADS = "qwen35.attention.head_count_kv"
_RECURRENT = "qwen35.attention.recurrent_layers"
_TILED = "qwen35.ssm.v_head_reordered"


def _settings(metadata: Metadata, layers: int, tensors: Collection[str]) -> dict[str, Any]:
    if not metadata.flag(_TILED, default=True):
        raise ValueError(f"key '{_TILED}' is false, which is not supported")
    recurrent = _recurrent_layers(metadata, layers)
    if isinstance(metadata.get(_KV_HEADS), list):
        metadata = Metadata(metadata | {_KV_HEADS: _listed_kv_heads(metadata, recurrent)})
    settings = transformer_settings(metadata, "qwen35", has_partial_rotary=True)
    settings["rope_parameters"] |= {
        **partial_rotary_parameters(metadata, "qwen35", settings["head_dim"]),
        "mrope_section": _mrope_sections(metadata),
        "mrope_interleaved": True,
    }
    key_heads = metadata.integer("qwen35.ssm.group_count", 1, MAX_HEADS)
    value_heads = metadata.integer("qwen35.ssm.time_step_rank", 1, MAX_HEADS)
    value_width = metadata.integer("qwen35.ssm.inner_size", 1, MAX_WIDTH)
    check_divides("qwen35.ssm.group_count", key_heads, "qwen35.ssm.time_step_rank", value_heads)
    check_divides("qwen35.ssm.time_step_rank", value_heads, "qwen35.ssm.inner_size", value_width)
    return settings | {
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": metadata.integer("qwen35.ssm.state_size", 1, MAX_HEAD_SIZE),
        "linear_value_head_dim": value_width // value_heads,
        "linear_conv_kernel_dim": metadata.integer("qwen35.ssm.conv_kernel", 1, MAX_HEAD_SIZE),
        "layer_types": ["linear_attention" if each else "full_attention" for each in recurrent],
    }


def _recurrent_layers(metadata: Metadata, layers: int) -> list[bool]:
    if _RECURRENT in metadata:
        return [bool(flag) for flag in metadata.per_layer(_RECURRENT, layers)]
    if isinstance(metadata.get(_KV_HEADS), list):
        return [heads == 0 for heads in metadata.per_layer(_KV_HEADS, layers)]
    return _recurrent_by_interval(metadata, layers)


def _recurrent_by_interval(metadata: Metadata, layers: int) -> list[bool]:
    interval = metadata.integer("qwen35.full_attention_interval", 1, MAX_LAYERS, default=4)
    return [(layer + 1) % interval != 0 for layer in range(layers)]


def _listed_kv_heads(metadata: Metadata, recurrent: list[bool]) -> int:
    listed = metadata.per_layer(_KV_HEADS, len(recurrent))
    counts = {heads for heads, skip in zip(listed, recurrent, strict=True) if not skip}
    if len(counts) > 1:
        raise ValueError(f"key '{_KV_HEADS}' differs between attention layers; expected one count")
    return max(counts, default=1)


def _mrope_sections(metadata: Metadata) -> list[int]:
    key = "qwen35.rope.dimension_sections"
    sections = [section for section in metadata.array(key, int) if section]
    if len(sections) != 3 or not all(0 < section <= MAX_HEAD_SIZE for section in sections):
        raise ValueError(f"key '{key}' must hold three sections of 1 to {MAX_HEAD_SIZE}")
    return sections


def _was_released(metadata: Metadata, layers: int) -> bool:
    if isinstance(metadata.get(_KV_HEADS), list):
        return False
    return _recurrent_layers(metadata, layers) == _recurrent_by_interval(metadata, layers)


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

ARCHITECTURE = Architecture(
    model_type="qwen3_5_text",
    settings=_settings,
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
    value_fixes={
        **{f"{name}_norm.weight": lambda values: values - 1 for name in _ZERO_CENTERED_NORMS},
        "ssm_a": _log_decay,
    },
    tiled_inputs={"ssm_out.weight": _heads},
    skipped_prefixes=("v.", "mtp."),
    was_released=_was_released,
)
