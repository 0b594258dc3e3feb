"""Random blocks in the shapes and types of Gemma 3's and gpt-oss's published files."""

from pathlib import Path

import numpy as np

from .random_blocks import Type, random_matrix
from .random_model import Matrix, write_file

_GPT_OSS_LAYERS = 4  # of 24, which take 12 GB


def write_gemma3(path: Path) -> None:
    """Gemma-3-1B in Q4_0. Its rows are too short for Q6_K, so the tied embedding is Q8_0."""
    layers, hidden, ffn, heads, head_size = 26, 1152, 6912, 4, 256
    generator = np.random.default_rng(0)
    sizes = _attention_sizes(hidden, heads * head_size, head_size)
    sizes |= {"ffn_gate": (ffn, hidden), "ffn_up": (ffn, hidden), "ffn_down": (hidden, ffn)}
    norms = dict.fromkeys(("attn", "post_attention", "ffn", "post_ffw"), hidden)
    norms |= dict.fromkeys(("attn_q", "attn_k"), head_size)
    matrices = {"token_embd.weight": random_matrix(generator, (262_144, hidden), Type.Q8_0)}
    floats = {"output_norm.weight": np.ones(hidden, np.float32)}
    for layer in range(layers):
        for name, size in sizes.items():
            matrices[f"blk.{layer}.{name}.weight"] = random_matrix(generator, size, Type.Q4_0)
        for name, width in norms.items():
            floats[f"blk.{layer}.{name}_norm.weight"] = np.ones(width, np.float32)
    keys = _keys(layers, hidden, ffn, heads, 1, head_size)
    keys |= {"context_length": 32_768, "rope.freq_base": 1e6, "attention.sliding_window": 512}
    _write(path, "gemma3", keys, matrices, floats)


def write_gpt_oss(path: Path) -> None:
    """Some layers of gpt-oss-20b, with MXFP4 experts and all else in Q8_0."""
    hidden, heads, kv_heads, head_size, experts = 2880, 64, 8, 64, 32
    generator = np.random.default_rng(0)

    def small(*size: int) -> np.ndarray:
        return generator.standard_normal(size, np.float32) / np.float32(hidden**0.5)

    matrices = {
        "token_embd.weight": random_matrix(generator, (201_088, hidden), Type.Q8_0, spread=1),
        "output.weight": random_matrix(generator, (201_088, hidden), Type.Q8_0),
    }
    floats = {"output_norm.weight": np.ones(hidden, np.float32)}
    attention = _attention_sizes(hidden, heads * head_size, kv_heads * head_size)
    sizes = {name: (size, Type.Q8_0) for name, size in attention.items()}
    for part in ("gate", "up", "down"):
        sizes[f"ffn_{part}_exps"] = (experts, hidden, hidden), Type.MXFP4
    for layer in range(_GPT_OSS_LAYERS):
        for name, (size, kind) in sizes.items():
            matrices[f"blk.{layer}.{name}.weight"] = random_matrix(generator, size, kind)
            floats[f"blk.{layer}.{name}.bias"] = small(*size[:-1])
        floats[f"blk.{layer}.ffn_gate_inp.weight"] = small(experts, hidden)
        floats[f"blk.{layer}.ffn_gate_inp.bias"] = small(experts)
        floats[f"blk.{layer}.attn_sinks.weight"] = small(heads)
        for name in ("attn", "post_attention"):
            floats[f"blk.{layer}.{name}_norm.weight"] = np.ones(hidden, np.float32)
    keys = _keys(_GPT_OSS_LAYERS, hidden, hidden, heads, kv_heads, head_size) | {
        "context_length": 131_072,
        "rope.freq_base": 1.5e5,
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": 32.0,
        "rope.scaling.original_context_length": 4096,
        "attention.sliding_window": 128,
        "expert_count": experts,
        "expert_used_count": 4,
        "expert_feed_forward_length": hidden,
    }
    _write(path, "gpt-oss", keys, matrices, floats)


# By a model's name, its one type and its writer.
FAMILY_SHAPES = {"Gemma-3-1B": ("Q4_0", write_gemma3), "gpt-oss-20b": ("MXFP4", write_gpt_oss)}


def _attention_sizes(hidden: int, queries: int, keys: int) -> dict[str, tuple[int, ...]]:
    return {
        "attn_q": (queries, hidden),
        "attn_k": (keys, hidden),
        "attn_v": (keys, hidden),
        "attn_output": (hidden, queries),
    }


def _keys(
    layers: int, hidden: int, ffn: int, heads: int, kv_heads: int, head_size: int
) -> dict[str, object]:
    return {
        "block_count": layers,
        "embedding_length": hidden,
        "feed_forward_length": ffn,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": head_size,
        "attention.value_length": head_size,
        "attention.layer_norm_rms_epsilon": 1e-6,
    }


def _write(
    path: Path,
    name: str,
    keys: dict[str, object],
    matrices: dict[str, Matrix],
    floats: dict[str, np.ndarray],
) -> None:
    write_file(path, name, {f"{name}.{key}": x for key, x in keys.items()}, matrices, floats)
