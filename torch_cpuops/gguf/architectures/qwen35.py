"""Qwen3.5, in which most layers are delta nets, from llama.cpp's converter or from Ollama's."""

from typing import Any

import torch
from torch import Tensor

from ...models import grouped_order
from ..metadata import Metadata
from ..rope import partial_rotary_parameters
from ..settings import (
    MAX_HEAD_SIZE,
    MAX_HEADS,
    MAX_LAYERS,
    MAX_WIDTH,
    MlpSettings,
    check_divides,
    dense_mlp_settings,
    transformer_settings,
)
from .common import FUSED_QKV, LAYER_NAMES, Architecture

_KV_HEADS = "attention.head_count_kv"


def hybrid_settings(
    metadata: Metadata, name: str, layers: int, mlp_settings: MlpSettings = dense_mlp_settings
) -> dict[str, Any]:
    ssm, kv_heads = f"{name}.ssm", f"{name}.{_KV_HEADS}"
    if not metadata.flag(f"{ssm}.v_head_reordered", default=True):
        raise ValueError(f"key '{ssm}.v_head_reordered' is false, which is not supported")
    recurrent = _recurrent_layers(metadata, name, layers)
    if isinstance(metadata.get(kv_heads), list):
        metadata = Metadata(metadata | {kv_heads: _listed_kv_heads(metadata, kv_heads, recurrent)})
    settings = transformer_settings(
        metadata, name, has_partial_rotary=True, mlp_settings=mlp_settings
    )
    settings["rope_parameters"] |= {
        **partial_rotary_parameters(metadata, name, settings["head_dim"]),
        "mrope_section": _mrope_sections(metadata, name),
        "mrope_interleaved": True,
    }
    key_heads = metadata.integer(f"{ssm}.group_count", 1, MAX_HEADS)
    value_heads = metadata.integer(f"{ssm}.time_step_rank", 1, MAX_HEADS)
    value_width = metadata.integer(f"{ssm}.inner_size", 1, MAX_WIDTH)
    check_divides(f"{ssm}.group_count", key_heads, f"{ssm}.time_step_rank", value_heads)
    check_divides(f"{ssm}.time_step_rank", value_heads, f"{ssm}.inner_size", value_width)
    return settings | {
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": metadata.integer(f"{ssm}.state_size", 1, MAX_HEAD_SIZE),
        "linear_value_head_dim": value_width // value_heads,
        "linear_conv_kernel_dim": metadata.integer(f"{ssm}.conv_kernel", 1, MAX_HEAD_SIZE),
        "layer_types": ["linear_attention" if each else "full_attention" for each in recurrent],
    }


def _recurrent_layers(metadata: Metadata, name: str, layers: int) -> list[bool]:
    if (key := f"{name}.attention.recurrent_layers") in metadata:
        return [bool(flag) for flag in metadata.per_layer(key, layers)]
    if isinstance(metadata.get(key := f"{name}.{_KV_HEADS}"), list):
        return [heads == 0 for heads in metadata.per_layer(key, layers)]
    interval = metadata.integer(f"{name}.full_attention_interval", 1, MAX_LAYERS, default=4)
    return [(layer + 1) % interval != 0 for layer in range(layers)]


def _listed_kv_heads(metadata: Metadata, key: str, recurrent: list[bool]) -> int:
    listed = metadata.per_layer(key, len(recurrent))
    counts = {heads for heads, skip in zip(listed, recurrent, strict=True) if not skip}
    if len(counts) > 1:
        raise ValueError(f"key '{key}' differs between attention layers; expected one count")
    return max(counts, default=1)


def _mrope_sections(metadata: Metadata, name: str) -> list[int]:
    key = f"{name}.rope.dimension_sections"
    sections = [section for section in metadata.array(key, int) if section]
    if len(sections) != 3 or not all(0 < section <= MAX_HEAD_SIZE for section in sections):
        raise ValueError(f"key '{key}' must hold three sections of 1 to {MAX_HEAD_SIZE}")
    return sections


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
    settings=lambda metadata, layers, tensors: hybrid_settings(metadata, "qwen35", layers),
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
)
