"""Files of older converters, other sizes and other types, made by changing a family's."""

import gguf
import numpy as np

from .encoders import random_blocks
from .writer import Contents, RawTensor


def changed(contents, keys=(), tensors=()):
    """Keys are given without the architecture's name. None removes a key or a tensor."""
    name = contents.metadata["general.architecture"]
    metadata = contents.metadata | {f"{name}.{key}": x for key, x in dict(keys).items()}
    parts = metadata, contents.tensors | dict(tensors)
    return Contents(*({key: x for key, x in part.items() if x is not None} for part in parts))


def _with_keys(keys):
    return lambda contents: changed(contents, keys)


def _deepened(contents):
    """To the 62 layers by which llama.cpp knows the 27B."""
    layers = {
        name.replace(f"blk.{layer % 6}.", f"blk.{layer}."): tensor
        for layer in range(62)
        for name, tensor in contents.tensors.items()
        if name.startswith(f"blk.{layer % 6}.")
    }
    # Or so many layers would magnify rounding.
    faint = RawTensor.of_floats(np.full(64, 0.1))
    layers |= {name: faint for name in layers if ".post_" in name}
    return changed(contents, {"block_count": 62}, layers)


def _with_unread_keys(contents):
    """As the published checkpoints have them."""
    tensors = {
        f"blk.{layer + 2}.attn_{name}.weight": contents.tensors[f"blk.{layer}.attn_{name}.weight"]
        for layer in range(2)
        for name in ("k", "v", "k_norm")
    }
    return changed(contents, tensors=tensors)


def _in_nvfp4(contents):
    generator, tensors = np.random.RandomState(0), {}
    for name, tensor in sorted(contents.tensors.items()):
        *experts, rows, columns = shape = (1, *tensor.shape)[-max(len(tensor.shape), 2) :]
        if rows > 8 and columns == 64 and name != "token_embd.weight":
            blocks, _ = random_blocks(generator, np.prod(shape[:-1]), columns, "NVFP4")
            tensors[name] = RawTensor(shape, gguf.GGMLQuantizationType.NVFP4, blocks)
            for kind in ("scale", "input_scale"):
                scales = generator.uniform(0.5, 3, experts or 1)
                tensors[name.replace("weight", kind)] = RawTensor.of_floats(scales)
    return changed(contents, {"expert_used_count": 4}, tensors)  # Rounding changes no choice.


# The family, and the change.
VARIANTS = {
    "gemma3, no key for the windows' base": ("gemma3", _with_keys({"rope.freq_base_swa": None})),
    "gemma3, another period": ("gemma3", _with_keys({"attention.sliding_window_pattern": 2})),
    "gemma3, 27B": ("gemma3", _deepened),
    "gemma4, unread keys": ("gemma4, shared keys", _with_unread_keys),
    "mistral3, no temperature": ("ministral3", _with_keys({"attention.temperature_scale": None})),
    "mistral3, another multiplier": (
        "ministral3",
        _with_keys({"rope.scaling.yarn_log_multiplier": 0.25}),
    ),
    "granite 4": (
        "granite",
        _with_keys(
            {"attention.head_count_kv": [2, 2], "expert_count": 0, "rope.scaling.finetuned": True}
            | {"attention.scale": None, "residual_scale": None, "ssm.conv_kernel": 4}
        ),
    ),
    "yarn with a gain": ("qwen3, attn_factor", _with_keys({"rope.scaling.attn_factor": 1.5})),
    "NVFP4": ("mixtral", _in_nvfp4),
}
