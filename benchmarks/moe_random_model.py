"""Writes a GGUF file of Qwen3.5-35B-A3B's shape, with random weights in the types of Q4_K_S."""

import math
from functools import partial
from pathlib import Path

import gguf
import numpy as np
from gguf_random_model import (
    VOCABULARY,
    Matrix,
    Shape,
    matrix_sizes,
    model_keys,
    side_tensors,
    write_file,
)

EXPERTS, ACTIVE_EXPERTS = 256, 8

Type = gguf.GGMLQuantizationType
_CODES = {Type.Q4_K: 16, Type.Q5_K: 32, Type.Q6_K: 64}


def write_model(
    path: Path, layers: int, experts: int = EXPERTS, vocabulary: int = VOCABULARY
) -> None:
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

    matrices = {}
    for name, dimensions in sizes.items():
        kind = _type_in_q4_k_s(name, layers)
        spread = 1.0 if name == "token_embd.weight" else dimensions[-1] ** -0.5
        nbytes = math.prod(gguf.quant_shape_to_byte_shape(dimensions, kind))
        make_blocks = partial(_random_blocks, generator, nbytes, kind, spread)
        matrices[name] = Matrix(dimensions, kind, nbytes, make_blocks)
    keys = model_keys(shape, "qwen35moe") | {
        "qwen35moe.expert_count": experts,
        "qwen35moe.expert_used_count": ACTIVE_EXPERTS,
        "qwen35moe.expert_feed_forward_length": shape.ffn,
        "qwen35moe.expert_shared_feed_forward_length": shape.ffn,
    }
    write_file(path, "qwen35moe", keys, matrices, floats)


def _type_in_q4_k_s(name: str, layers: int) -> Type:
    if not name.startswith("blk."):
        return Type.Q6_K if name == "output.weight" else Type.Q4_K
    _, layer, role, _ = name.split(".")
    is_early_value = role in ("attn_v", "attn_qkv") and int(layer) < 4
    is_early_down = role.startswith("ffn_down") and int(layer) < layers // 8
    return Type.Q5_K if is_early_value or is_early_down else Type.Q4_K


def _random_blocks(
    generator: np.random.Generator, nbytes: int, kind: Type, spread: float
) -> np.ndarray:
    """Random codes and sub-block scales, for weights of mean 0 and standard deviation `spread`."""
    noise = generator.bit_generator.random_raw(-(-nbytes // 8)).view(np.uint8)
    blocks = noise[:nbytes].reshape(-1, gguf.GGML_QUANT_SIZES[kind][1])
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
