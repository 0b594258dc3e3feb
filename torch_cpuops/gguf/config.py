"""Turns a file's metadata into the arguments of a transformers configuration."""

from dataclasses import dataclass
from typing import Any

from .._core.text import quoted
from .header import MAX_ARRAY_ELEMENTS, Header
from .metadata import Metadata

# A 27B model has 64 layers, widths up to 17,408, and up to 48 heads of up to 256.
MAX_LAYERS = 1 << 10
MAX_WIDTH = 1 << 20
MAX_HEADS = 1 << 10
MAX_HEAD_SIZE = 1 << 12
_MAX_INT32 = (1 << 31) - 1

EMBEDDING = "token_embd.weight"
HEAD = "output.weight"

_MODEL_TYPES = {"qwen3": "qwen3", "qwen35": "qwen3_5_text"}
_ROPE_SCALING_KEYS = [
    "type",
    "factor",
    "original_context_length",
    "finetuned",
    "yarn_beta_fast",
    "yarn_beta_slow",
]


@dataclass(frozen=True)
class Architecture:
    model_type: str
    settings: dict[str, Any]
    prediction_prefixes: tuple[str, ...]

    def is_prediction_tensor(self, name: str) -> bool:
        """Layers for multi-token prediction follow the model's own, and are not loaded."""
        return name.startswith(self.prediction_prefixes)


def read_architecture(header: Header) -> Architecture:
    metadata = header.metadata
    _check_container(metadata)
    name = metadata.choice("general.architecture", tuple(_MODEL_TYPES))
    blocks = metadata.integer(f"{name}.block_count", 1, MAX_LAYERS)
    layers = blocks - metadata.integer(f"{name}.nextn_predict_layers", 0, blocks - 1, default=0)
    settings = {
        "num_hidden_layers": layers,
        "vocab_size": _vocabulary_size(header),
        "tie_word_embeddings": all(entry.name != HEAD for entry in header.entries),
        **_transformer_settings(metadata, name),
    }
    if name == "qwen35":
        settings |= _delta_net_settings(metadata, layers)
    settings["rope_parameters"] = _rope_parameters(metadata, name, settings)
    prediction_prefixes = tuple(f"blk.{layer}." for layer in range(layers, blocks))
    return Architecture(_MODEL_TYPES[name], settings, prediction_prefixes)


def _check_container(metadata: Metadata) -> None:
    parts = metadata.integer("split.count", 0, _MAX_INT32, default=1)
    if parts > 1:
        raise ValueError(
            f"this is one part of a file split in {parts} (key 'split.count'): "
            "join them with `llama-gguf-split --merge`"
        )
    version = metadata.get("general.quantization_version", 2)
    if type(version) not in (int, float):
        raise ValueError(
            f"key 'general.quantization_version' is {quoted(version)}, not a number: "
            "such files put each block's scale last, which is not supported"
        )


def _vocabulary_size(header: Header) -> int:
    if tokens := header.metadata.array("tokenizer.ggml.tokens", str, default=[]):
        return len(tokens)
    rows = next((entry.shape[0] for entry in header.entries if entry.name == EMBEDDING), None)
    if rows is None:
        raise ValueError(f"tensor '{EMBEDDING}' is missing")
    if not 1 <= rows <= MAX_ARRAY_ELEMENTS:
        raise ValueError(
            f"tensor '{EMBEDDING}' has {rows} rows; expected 1 to {MAX_ARRAY_ELEMENTS}"
        )
    return rows


def _transformer_settings(metadata: Metadata, name: str) -> dict[str, Any]:
    attention = f"{name}.attention"
    hidden = metadata.integer(f"{name}.embedding_length", 1, MAX_WIDTH)
    heads = metadata.integer(f"{attention}.head_count", 1, MAX_HEADS)
    kv_heads = metadata.integer(f"{attention}.head_count_kv", 1, MAX_HEADS, default=heads)
    _check_divides(f"{attention}.head_count_kv", kv_heads, f"{attention}.head_count", heads)
    head_size = metadata.integer(f"{attention}.key_length", 2, MAX_HEAD_SIZE, hidden // heads)
    metadata.integer(f"{attention}.value_length", head_size, head_size, default=head_size)
    return {
        "hidden_size": hidden,
        "intermediate_size": metadata.integer(f"{name}.feed_forward_length", 1, MAX_WIDTH),
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_size,
        "max_position_embeddings": metadata.integer(f"{name}.context_length", 1, _MAX_INT32),
        "rms_norm_eps": metadata.number(f"{attention}.layer_norm_rms_epsilon", above=0),
    }


def _delta_net_settings(metadata: Metadata, layers: int) -> dict[str, Any]:
    key_heads = metadata.integer("qwen35.ssm.group_count", 1, MAX_HEADS)
    value_heads = metadata.integer("qwen35.ssm.time_step_rank", 1, MAX_HEADS)
    value_width = metadata.integer("qwen35.ssm.inner_size", 1, MAX_WIDTH)
    _check_divides("qwen35.ssm.group_count", key_heads, "qwen35.ssm.time_step_rank", value_heads)
    _check_divides("qwen35.ssm.time_step_rank", value_heads, "qwen35.ssm.inner_size", value_width)
    interval = metadata.integer("qwen35.full_attention_interval", 1, MAX_LAYERS, default=4)
    return {
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": metadata.integer("qwen35.ssm.state_size", 1, MAX_HEAD_SIZE),
        "linear_value_head_dim": value_width // value_heads,
        "linear_conv_kernel_dim": metadata.integer("qwen35.ssm.conv_kernel", 1, MAX_HEAD_SIZE),
        "layer_types": [
            "linear_attention" if (layer + 1) % interval else "full_attention"
            for layer in range(layers)
        ],
    }


def _rope_parameters(metadata: Metadata, name: str, settings: dict[str, Any]) -> dict[str, Any]:
    head_size = settings["head_dim"]
    key = f"{name}.rope.dimension_count"
    rotary_size = metadata.integer(key, 2 if name == "qwen35" else head_size, head_size, head_size)
    if rotary_size % 2:
        raise ValueError(f"key '{key}' is {rotary_size}; expected an even number")
    parameters = _rope_scaling(
        metadata, f"{name}.rope.scaling.", settings["max_position_embeddings"]
    )
    parameters["rope_theta"] = metadata.number(f"{name}.rope.freq_base", above=1, default=10000.0)
    if name == "qwen35":
        share = rotary_size / head_size
        if int(head_size * share) != rotary_size:  # transformers rounds this product down.
            share = (rotary_size + 0.5) / head_size
        parameters |= {
            "partial_rotary_factor": share,
            "mrope_section": _mrope_sections(metadata),
            "mrope_interleaved": True,
        }
    return parameters


def _rope_scaling(metadata: Metadata, prefix: str, context: int) -> dict[str, Any]:
    neutral = ["attn_factor"] if metadata.get(prefix + "attn_factor", 1) == 1 else []
    metadata.refuse_unknown(prefix, {prefix + key for key in (*_ROPE_SCALING_KEYS, *neutral)})
    kind = metadata.choice(prefix + "type", ("none", "linear", "yarn"), default="linear")
    if kind == "none" or metadata.get(prefix + "factor", 0) in (0, 1):  # 0 stands for "unset".
        return {"rope_type": "default"}
    parameters = {"rope_type": kind, "factor": metadata.number(prefix + "factor", above=1)}
    if kind == "yarn":
        original = metadata.integer(prefix + "original_context_length", 1, _MAX_INT32, context)
        parameters |= {
            "original_max_position_embeddings": original,
            "beta_fast": metadata.number(prefix + "yarn_beta_fast", above=1e-6, default=32.0),
            "beta_slow": metadata.number(prefix + "yarn_beta_slow", above=1e-6, default=1.0),
        }
    return parameters


def _mrope_sections(metadata: Metadata) -> list[int]:
    key = "qwen35.rope.dimension_sections"
    sections = [section for section in metadata.array(key, int) if section]
    if len(sections) != 3 or not all(0 < section <= MAX_HEAD_SIZE for section in sections):
        raise ValueError(f"key '{key}' must hold three sections of 1 to {MAX_HEAD_SIZE}")
    return sections


def _check_divides(divisor_key: str, divisor: int, key: str, value: int) -> None:
    if value % divisor:
        raise ValueError(f"key '{key}' is {value}, not a multiple of '{divisor_key}' ({divisor})")
