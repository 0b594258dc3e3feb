"""Writes a GGUF file of a Bonsai-2 model's shape, with random ternary weights."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import gguf
import numpy as np

VOCABULARY, HEAD_SIZE, DELTA_HEAD_SIZE = 248_320, 256, 128

# Type id, weights to a block, and whether the scale precedes the codes.
BLOCK_TYPES = {"PQ2_0": (142, 128, True), "Q2_0": (42, 64, True), "TQ2_0": (35, 256, False)}
_TERNARY_BYTES = bytes(b for b in range(256) if all(b >> s & 3 != 3 for s in (0, 2, 4, 6)))
_TO_TERNARY = (_TERNARY_BYTES * 3).ljust(256, b"\x55")  # The spare bytes become four zeros.


@dataclass(frozen=True)
class Shape:
    layers: int
    hidden: int
    ffn: int
    heads: int
    kv_heads: int
    value_heads: int
    tied: bool
    rotation_block: int | None
    vocabulary: int = VOCABULARY
    key_heads: int = 16


SHAPES = {
    # A quarter of the 2B's width: on two cores its products take as long as the 2B's on many.
    "narrow": Shape(24, 512, 1536, 2, 1, 4, tied=True, rotation_block=512, key_heads=4),
    "2B": Shape(24, 2048, 6144, 8, 2, 16, tied=True, rotation_block=512),
    "27B": Shape(64, 5120, 17408, 24, 4, 48, tied=False, rotation_block=1024),
}


@dataclass(frozen=True)
class Matrix:
    size: tuple[int, ...]
    type_id: int
    nbytes: int
    make_blocks: Callable[[], np.ndarray]


def write_model(path: Path, shape: Shape, block_type: str) -> None:
    type_id, block_weights, _ = BLOCK_TYPES[block_type]
    sizes, generator = dict(matrix_sizes(shape)), np.random.default_rng(0)
    matrices = {
        name: Matrix(
            size,
            type_id,
            math.prod(size) // block_weights * (block_weights // 4 + 2),
            # Unit variance through the layers, and logits about as spread as a trained model's.
            partial(
                _random_blocks, generator, size, block_type, 1 if name.startswith("blk.") else 3
            ),
        )
        for name, size in sizes.items()
    }
    keys = model_keys(shape, "qwen35")
    if shape.rotation_block:
        keys |= _rotation_keys(shape, sizes)
    write_file(path, "qwen35", keys, matrices, dict(side_tensors(shape)))


def write_file(
    path: Path,
    architecture: str,
    keys: dict[str, object],
    matrices: dict[str, Matrix],
    floats: dict[str, np.ndarray],
) -> None:
    """Adds a tokenizer, and holds one matrix in memory at a time."""
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in (keys | _tokenizer_keys(matrices["token_embd.weight"].size[0])).items():
        kind = (
            gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        )
        writer.add_key_value(key, value, kind)
    for name, matrix in matrices.items():
        writer.add_tensor_info(
            name, matrix.size, np.dtype(np.int8), matrix.nbytes, raw_dtype=matrix.type_id
        )
    for name, values in floats.items():
        writer.add_tensor_info(name, values.shape, values.dtype, values.nbytes)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for matrix in matrices.values():
        writer.write_tensor_data(matrix.make_blocks())
    for values in floats.values():
        writer.write_tensor_data(values)
    writer.close()


def _random_blocks(
    generator: np.random.Generator, size: tuple[int, int], block_type: str, gain: float
) -> np.ndarray:
    _, block_weights, scale_first = BLOCK_TYPES[block_type]
    count = math.prod(size) // block_weights
    noise = generator.bytes(count * block_weights // 4)
    codes = np.frombuffer(noise.translate(_TO_TERNARY), np.uint8)
    scales = generator.uniform(0.9, 1.5, math.prod(size) // 256) * gain / math.sqrt(size[1])
    scale_bytes = scales.astype(np.float16).repeat(256 // block_weights)[:, None].view(np.uint8)
    parts = [scale_bytes, codes.reshape(count, -1)]
    return np.concatenate(parts if scale_first else parts[::-1], axis=1)


def _is_attention(layer: int) -> bool:
    return layer % 4 == 3


def matrix_sizes(shape: Shape) -> Iterator[tuple[str, tuple[int, int]]]:
    hidden, values = shape.hidden, shape.value_heads * DELTA_HEAD_SIZE
    mlp = {
        "ffn_gate": (shape.ffn, hidden),
        "ffn_up": (shape.ffn, hidden),
        "ffn_down": (hidden, shape.ffn),
    }
    attention = {
        "attn_q": (2 * shape.heads * HEAD_SIZE, hidden),
        "attn_k": (shape.kv_heads * HEAD_SIZE, hidden),
        "attn_v": (shape.kv_heads * HEAD_SIZE, hidden),
        "attn_output": (hidden, shape.heads * HEAD_SIZE),
    }
    delta_net = {
        "attn_qkv": (2 * shape.key_heads * DELTA_HEAD_SIZE + values, hidden),
        "attn_gate": (values, hidden),
        "ssm_out": (hidden, values),
    }
    yield "token_embd.weight", (shape.vocabulary, hidden)
    if not shape.tied:
        yield "output.weight", (shape.vocabulary, hidden)
    for layer in range(shape.layers):
        for name, size in ((attention if _is_attention(layer) else delta_net) | mlp).items():
            yield f"blk.{layer}.{name}.weight", size


def side_tensors(shape: Shape) -> Iterator[tuple[str, np.ndarray]]:
    generator = np.random.default_rng(1)
    hidden, heads, bound = shape.hidden, shape.value_heads, math.sqrt(3 / shape.hidden)
    norms = {
        "attn_norm.weight": (0.9, 1.1, hidden),
        "post_attention_norm.weight": (0.9, 1.1, hidden),
    }
    attention = {f"attn_{name}_norm.weight": (0.9, 1.1, HEAD_SIZE) for name in "qk"}
    delta_net = {
        "ssm_alpha.weight": (-bound, bound, (heads, hidden)),
        "ssm_beta.weight": (-bound, bound, (heads, hidden)),
        "ssm_conv1d.weight": (-0.8, 0.8, ((2 * shape.key_heads + heads) * DELTA_HEAD_SIZE, 4)),
        "ssm_a": (-1, -0.05, heads),
        "ssm_dt.bias": (-3, 0, heads),
        "ssm_norm.weight": (0.9, 1.1, DELTA_HEAD_SIZE),
    }
    yield "output_norm.weight", np.ones(hidden, np.float32)
    for layer in range(shape.layers):
        for name, spread in (norms | (attention if _is_attention(layer) else delta_net)).items():
            yield f"blk.{layer}.{name}", generator.uniform(*spread).astype(np.float32)


def model_keys(shape: Shape, architecture: str) -> dict[str, object]:
    keys = {
        "block_count": shape.layers,
        "context_length": 262_144,
        "embedding_length": shape.hidden,
        "feed_forward_length": shape.ffn,
        "attention.head_count": shape.heads,
        "attention.head_count_kv": shape.kv_heads,
        "attention.key_length": HEAD_SIZE,
        "attention.value_length": HEAD_SIZE,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": 1e7,
        "rope.dimension_count": 64,
        "rope.dimension_sections": [11, 11, 10, 0],
        "full_attention_interval": 4,
        "ssm.conv_kernel": 4,
        "ssm.state_size": DELTA_HEAD_SIZE,
        "ssm.group_count": shape.key_heads,
        "ssm.time_step_rank": shape.value_heads,
        "ssm.inner_size": shape.value_heads * DELTA_HEAD_SIZE,
    }
    return {f"{architecture}.{key}": value for key, value in keys.items()}


def _rotation_keys(shape: Shape, matrices: dict[str, tuple[int, int]]) -> dict[str, object]:
    widths = sorted({columns for _, columns in matrices.values()})
    keys = {
        "version": 2 if shape.tied else 1,
        "tied_output": shape.tied,
        "block_size": shape.rotation_block,
        "transform": "normalized-sylvester-walsh-hadamard",
        "axis": "input-last-dimension",
        "sign_mode": "explicit",
        "sign_widths": widths,
        "sign_values": np.random.default_rng(2).choice([-1, 1], sum(widths)).tolist(),
        "weight_names": [name for name in matrices if name != "token_embd.weight"],
        "inverse_weight_names": ["token_embd.weight"],
        "gdn_v_grouped": True,
    }
    return {f"prism.hadamard.{key}": value for key, value in keys.items()}


def _tokenizer_keys(vocabulary: int) -> dict[str, object]:
    """As many tokens and merges as the real one, since reading them is part of loading."""
    tokens = list(gguf.vocab.bytes_to_unicode().values())
    letters, merges = "abcdefghijklmnopqrstuvwxyz", []
    stems = list(letters)
    for index in range(vocabulary - 257):
        stem, letter = stems[index // 26], letters[index % 26]
        stems.append(stem + letter)
        merges.append(f"{stem} {letter}")
    keys = {
        "model": "gpt2",
        "pre": "qwen35",
        "tokens": [*tokens, *stems[26:], "<|im_end|>"],
        "token_type": [1] * (vocabulary - 1) + [3],
        "merges": merges,
        "eos_token_id": vocabulary - 1,
    }
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
