"""Gemma 3's text model: windows, a norm after each block too, and a scaled embedding."""

from typing import Any

from ..keys import Row, Settings, Source, neutral
from ..rope import ATTENTION_FACTOR, ROPE, WHOLE_ROTARY, rope_keys
from ..settings import DENSE_MLP, HEAD_SIZE, HEADS_KEY, KV_HEADS, RMS_NORM, SIZES
from .common import LAYER_NAMES, PLUS_ONE, Architecture
from .windows import FULL, SLIDING, SLIDING_BASE_KEY, windows

_CAP = "final_logit_softcapping"
_LAYERS_OF_27B = 62


def _read_ropes(file: Source, settings: Settings) -> Settings:
    """Only the layers without a window are scaled."""
    for prefix in ("rope.global.", "rope.local."):  # Ollama's, whose files differ in more than keys
        file.metadata.refuse_unknown(file.key(prefix), set())
    base = file.number(SLIDING_BASE_KEY, above=1, default=10000.0)
    sliding = {"rope_type": "default", "rope_theta": base}
    full = ROPE.read(file, settings)["rope_parameters"]
    return {"rope_parameters": {SLIDING: sliding, FULL: full}}


def _write_ropes(config: Any) -> dict[str, Any]:
    sliding, full = config.rope_parameters[SLIDING], config.rope_parameters[FULL]
    base = {SLIDING_BASE_KEY: float(sliding["rope_theta"])}
    return rope_keys(full, config.max_position_embeddings) | base


def _read_cap(file: Source, settings: Settings) -> Settings:
    return {_CAP: file.number(_CAP, above=0) if file.get(_CAP, 0) != 0 else None}


def _write_cap(config: Any) -> dict[str, Any]:
    return {_CAP: float(cap)} if (cap := config.final_logit_softcapping) else {}


def _read_query_scale(file: Source, settings: Settings) -> Settings:
    """No key holds it: llama.cpp knows the one model that differs by its depth."""
    heads, hidden = settings["num_attention_heads"], settings["hidden_size"]
    file.check_divides(HEADS_KEY, heads, "embedding_length", hidden)
    is_27b = settings["num_hidden_layers"] == _LAYERS_OF_27B
    return {"query_pre_attn_scalar": hidden // heads if is_27b else settings["head_dim"]}


GEMMA = (
    *SIZES,
    RMS_NORM,
    neutral({ATTENTION_FACTOR: (1,)}),  # It would scale the layers with a window too.
    Row((*ROPE.names, SLIDING_BASE_KEY), _read_ropes, _write_ropes),
    Row((_CAP,), _read_cap, _write_cap),
)
GEMMA_NAMES = {
    **LAYER_NAMES,
    "post_attention_layernorm.weight": "post_attention_norm.weight",
    "pre_feedforward_layernorm.weight": "ffn_norm.weight",
    "post_feedforward_layernorm.weight": "post_ffw_norm.weight",
}
_NORMS = "output", "attn", "attn_q", "attn_k", "post_attention", "ffn", "post_ffw"

ARCHITECTURE = Architecture(
    name="gemma3",
    model_type="gemma3_text",
    keys=(
        *(*GEMMA, KV_HEADS, HEAD_SIZE, WHOLE_ROTARY, DENSE_MLP),
        windows(period=6),
        Row((), _read_query_scale),
    ),
    layer_names=GEMMA_NAMES,
    value_changes={f"{name}_norm.weight": PLUS_ONE for name in _NORMS},
)
