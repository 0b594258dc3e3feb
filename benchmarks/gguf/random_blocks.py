"""Writes GGUF files of random blocks, in the types that llama.cpp's quantizer would choose."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import gguf
import numpy as np

from .random_model import (
    SHAPES,
    VOCABULARY,
    Matrix,
    Shape,
    matrix_sizes,
    model_keys,
    side_tensors,
    write_file,
)

EXPERTS, ACTIVE_EXPERTS = 256, 8
# Layers, the hidden size, the MLP's, heads and key heads.
LLAMAS = {"SmolLM2-135M": (30, 576, 1536, 9, 3), "SmolLM2-1.7B": (24, 2048, 8192, 32, 32)}

Type = gguf.GGMLQuantizationType
_CODES = {Type.Q4_K: 16, Type.Q5_K: 32, Type.Q6_K: 64}
_FP4_SPREAD = math.sqrt(np.square([0, 0.5, 1, 1.5, 2, 3, 4, 6]).mean())


def write_mixture(
    path: Path, layers: int, experts: int = EXPERTS, vocabulary: int = VOCABULARY
) -> None:
    """Qwen3.5-35B-A3B's shape, in Q4_K_S."""
    shape = Shape(
        layers, 2048, 512, 16, 2, 32, tied=False, rotation_block=None, vocabulary=vocabulary
    )
    generator = np.random.default_rng(0)
    sizes: dict[str, tuple[int, ...]] = {}
    for name, size in matrix_sizes(shape):
        if ".ffn_" in name:
            sizes[name.replace(".weight", "_exps.weight")] = (experts, *size)
            sizes[name.replace(".weight", "_shexp.weight")] = size
        else:
            sizes[name] = size
    floats = dict(side_tensors(shape))
    for name in [name for name in floats if name.endswith(("_alpha.weight", "_beta.weight"))]:
        sizes[name] = floats.pop(name).shape
    for layer in range(layers):
        # Rows of about one length, in random directions, so that no expert is favoured.
        for name, rows in (("ffn_gate_inp", (experts,)), ("ffn_gate_inp_shexp", ())):
            values = generator.standard_normal((*rows, shape.hidden), np.float32)
            floats[f"blk.{layer}.{name}.weight"] = values / math.sqrt(shape.hidden)

    matrices = _matrices(sizes, "Q4_K_S", layers, generator)
    keys = model_keys(shape, "qwen35moe") | {
        "qwen35moe.expert_count": experts,
        "qwen35moe.expert_used_count": ACTIVE_EXPERTS,
        "qwen35moe.expert_feed_forward_length": shape.ffn,
        "qwen35moe.expert_shared_feed_forward_length": shape.ffn,
    }
    write_file(path, "qwen35moe", keys, matrices, floats)


def write_qwen(path: Path, name: str, recipe: str) -> None:
    shape = replace(SHAPES[name], rotation_block=None)
    matrices = _matrices(dict(matrix_sizes(shape)), recipe, shape.layers, np.random.default_rng(0))
    write_file(path, "qwen35", model_keys(shape, "qwen35"), matrices, dict(side_tensors(shape)))


def write_llama(path: Path, name: str, recipe: str) -> None:
    layers, hidden, ffn, heads, kv_heads = LLAMAS[name]
    head_size = hidden // heads
    layer = {
        **dict.fromkeys(("attn_q", "attn_output"), (hidden, hidden)),
        **dict.fromkeys(("attn_k", "attn_v"), (kv_heads * head_size, hidden)),
        **dict.fromkeys(("ffn_gate", "ffn_up"), (ffn, hidden)),
        "ffn_down": (hidden, ffn),
    }
    sizes = {"token_embd.weight": (49_152, hidden)}
    sizes |= {f"blk.{i}.{role}.weight": size for i in range(layers) for role, size in layer.items()}
    norms = ["output", *(f"blk.{i}.{role}" for i in range(layers) for role in ("attn", "ffn"))]
    keys = {
        "llama.block_count": layers,
        "llama.context_length": 8192,
        "llama.embedding_length": hidden,
        "llama.feed_forward_length": ffn,
        "llama.attention.head_count": heads,
        "llama.attention.head_count_kv": kv_heads,
        "llama.attention.layer_norm_rms_epsilon": 1e-5,
    }
    floats = {f"{norm}_norm.weight": np.ones(hidden, np.float32) for norm in norms}
    write_file(
        path, "llama", keys, _matrices(sizes, recipe, layers, np.random.default_rng(0)), floats
    )


def _matrices(
    sizes: Mapping[str, tuple[int, ...]], recipe: str, layers: int, generator: np.random.Generator
) -> dict[str, Matrix]:
    head = "output.weight" if "output.weight" in sizes else "token_embd.weight"
    matrices = {}
    for name, size in sizes.items():
        kind = _type_in(recipe, name, name == head, layers)
        spread = 1.0 if name == "token_embd.weight" != head else None
        matrices[name] = random_matrix(generator, size, kind, spread)
    return matrices


def random_matrix(
    generator: np.random.Generator, size: tuple[int, ...], kind: Type, spread: float | None = None
) -> Matrix:
    """Without a `spread`, its product keeps the variance of its input."""
    nbytes = math.prod(gguf.quant_shape_to_byte_shape(size, kind))
    make_blocks = partial(_random_blocks, generator, nbytes, kind, spread or size[-1] ** -0.5)
    return Matrix(size, kind, nbytes, make_blocks)


def _type_in(recipe: str, name: str, is_head: bool, layers: int) -> Type:
    if recipe == "Q8_0":
        return Type.Q8_0
    if not name.startswith("blk."):
        return Type.Q6_K if is_head else Type.Q4_K
    _, number, role, _ = name.split(".")
    layer, eighth = int(number), layers // 8
    is_value, is_down = role in ("attn_v", "attn_qkv"), role.startswith("ffn_down")
    if recipe == "Q4_K_S":
        return Type.Q5_K if (is_value and layer < 4) or (is_down and layer < eighth) else Type.Q4_K
    is_finer = not eighth <= layer < 7 * layers // 8 or (layer - eighth) % 3 == 2
    return Type.Q6_K if is_finer and (is_value or is_down) else Type.Q4_K


def _random_blocks(
    generator: np.random.Generator, nbytes: int, kind: Type, spread: float
) -> np.ndarray:
    """Random codes and sub-block scales, for weights of mean 0 and standard deviation `spread`."""
    noise = generator.bit_generator.random_raw(-(-nbytes // 8)).view(np.uint8)
    blocks = noise[:nbytes].reshape(-1, gguf.GGML_QUANT_SIZES[kind][1])
    if kind == Type.Q8_0:
        blocks[:, :2] = np.array([spread / np.arange(256).std()], np.float16).view(np.uint8)
        return blocks
    if kind == Type.Q4_0:  # Its codes lean to one side, so the scales take either sign.
        steps = generator.choice(np.array([-1, 1], np.float16), (len(blocks), 1))
        blocks[:, :2] = (steps * np.float16(spread / np.arange(16).std())).view(np.uint8)
        return blocks
    if kind == Type.MXFP4:
        blocks[:, 0] = 127 + round(math.log2(spread / _FP4_SPREAD))
        return blocks
    codes = np.arange(_CODES[kind])
    scales = np.arange(-128, 128) if kind == Type.Q6_K else np.arange(64)
    step = spread / codes.std() / math.sqrt(np.square(scales).mean())
    if kind == Type.Q6_K:
        blocks[:, -2:] = np.array([step], np.float16).view(np.uint8)
        return blocks
    # Each sub-block's minimum repeats its scale, so the second float centres all their codes.
    blocks[:, :4] = np.array([step, step * codes.mean()], np.float16).view(np.uint8)
    blocks[:, 8:12] = blocks[:, 4:8]
    blocks[:, 12:16] = (blocks[:, 12:16] & 15) * 17
    return blocks
