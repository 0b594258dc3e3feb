"""Phi-3, Phi-3.5 and Phi-4, which hold q, k and v as one matrix, and gate and up as another."""

import math
from typing import Any

import torch
from torch import Tensor

from ..keys import Row, Settings, SettingTensor, Source, neutral
from ..metadata import MAX_INT32
from ..rope import ATTENTION_FACTOR, ORIGINAL_CONTEXT, PARTIAL_ROTARY, ROPE, checked_factors
from ..settings import DENSE_MLP, HEAD_SIZE, KV_HEADS, RMS_NORM, SIZES, WINDOW_KEY
from .common import LAYER_NAMES, Architecture

_FACTORS = {"rope_factors_short.weight": "short_factor", "rope_factors_long.weight": "long_factor"}
_ORIGINAL = "original_max_position_embeddings"


def _read_window(file: Source, settings: Settings) -> Settings:
    """llama.cpp ignores it, but Phi-3-mini-4k has never seen further back."""
    return {"sliding_window": file.integer(WINDOW_KEY, 0, MAX_INT32, default=0) or None}


def _read_longrope(file: Source, settings: Settings) -> Settings:
    head = settings["hidden_size"] // settings["num_attention_heads"]
    file.integer("attention.key_length", head, head, default=head)
    context, gain = settings["max_position_embeddings"], file.number(ATTENTION_FACTOR, 0, 1.0)
    original = file.integer(ORIGINAL_CONTEXT, 1, MAX_INT32, default=context)
    if gain == 1 and _FACTORS.keys().isdisjoint(file.tensors):
        return {_ORIGINAL: original}
    if missing := [name for name in _FACTORS if name not in file.tensors]:
        raise ValueError(f"tensor '{missing[0]}' is missing")
    rope = {"rope_type": "longrope", "factor": max(context / original, 1.0), _ORIGINAL: original}
    rope["attention_factor"] = gain
    return {_ORIGINAL: original, "rope_parameters": settings["rope_parameters"] | rope}


def _write_longrope(config: Any) -> dict[str, Any]:
    rope = config.rope_parameters
    original = rope.get(_ORIGINAL, config.original_max_position_embeddings)
    if rope["rope_type"] != "longrope":
        return {ORIGINAL_CONTEXT: original}
    factor = max(rope.get("factor") or config.max_position_embeddings / original, 1)
    gain = rope.get("attention_factor") or math.sqrt(1 + math.log(factor, original))
    return {ORIGINAL_CONTEXT: original, ATTENTION_FACTOR: float(gain)}


def _factors(field: str) -> SettingTensor:
    def read(settings: Settings, name: str, factors: Tensor) -> Settings:
        rope = settings["rope_parameters"]
        pairs = int(settings["head_dim"] * rope["partial_rotary_factor"]) // 2
        values = checked_factors(name, factors, pairs).tolist()
        return settings | {"rope_parameters": rope | {field: values}}

    def write(config: Any) -> Tensor | None:
        values = config.rope_parameters.get(field)
        return None if values is None else torch.tensor(values, dtype=torch.float32)

    return SettingTensor(read, write)


ARCHITECTURE = Architecture(
    name="phi3",
    model_type="phi3",
    keys=(
        *(*SIZES, KV_HEADS, HEAD_SIZE, RMS_NORM, DENSE_MLP),
        neutral({"rope.scaling.factor": (0, 1)}),
        *(ROPE, PARTIAL_ROTARY),
        Row((ORIGINAL_CONTEXT, ATTENTION_FACTOR), _read_longrope, _write_longrope),
        Row((WINDOW_KEY,), _read_window, lambda config: {WINDOW_KEY: config.sliding_window or 0}),
    ),
    layer_names={
        **LAYER_NAMES,
        "self_attn.qkv_proj.weight": "attn_qkv.weight",
        "mlp.gate_up_proj.weight": "ffn_up.weight",
    },
    setting_tensors={name: _factors(field) for name, field in _FACTORS.items()},
)
