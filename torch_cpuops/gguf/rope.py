"""Turns a file's rotary keys and frequency factors into transformers' `rope_parameters`."""

import math
from typing import Any

import torch
from torch import Tensor

from .metadata import MAX_INT32, Metadata

_SCALING_KEYS = (
    *("type", "factor", "original_context_length", "finetuned"),
    *("yarn_beta_fast", "yarn_beta_slow"),
)
# What Llama 3.1 to 3.3 have, beside a `factor` of their own.
_LLAMA3_CONTEXT, _LLAMA3_LOW, _LLAMA3_HIGH = 8192, 1.0, 4.0


def rope_parameters(metadata: Metadata, name: str, context: int) -> dict[str, Any]:
    theta = metadata.number(f"{name}.rope.freq_base", above=1, default=10000.0)
    return _scaling(metadata, f"{name}.rope.scaling.", context) | {"rope_theta": theta}


def rotary_size(metadata: Metadata, name: str, head_size: int, least: int = 2) -> int:
    key = f"{name}.rope.dimension_count"
    size = metadata.integer(key, least, head_size, default=head_size)
    if size % 2:
        raise ValueError(f"key '{key}' is {size}; expected an even number")
    return size


def partial_rotary_parameters(metadata: Metadata, name: str, head_size: int) -> dict[str, float]:
    size = rotary_size(metadata, name, head_size)
    share = size / head_size
    if int(head_size * share) != size:  # transformers rounds this product down.
        share = (size + 0.5) / head_size
    return {"partial_rotary_factor": share}


def with_factors(settings: dict[str, Any], name: str, factors: Tensor) -> dict[str, Any]:
    """`settings`, with each rotary frequency divided by its entry in the tensor `name`."""
    parameters, context = settings["rope_parameters"], settings["max_position_embeddings"]
    pairs, theta = settings["head_dim"] // 2, parameters["rope_theta"]
    if factors.shape != (pairs,) or factors.min() <= 0:
        raise ValueError(f"tensor '{name}' must hold {pairs} positive factors")
    if parameters["rope_type"] == "yarn":
        raise ValueError(f"tensor '{name}' is not supported together with YaRN scaling")
    factors = factors.double() * parameters.get("factor", 1.0)
    largest = float(factors.max())
    if (
        largest > 1
        and context > _LLAMA3_CONTEXT
        and torch.allclose(factors, _llama3_factors(largest, theta, pairs), rtol=1e-5, atol=0)
    ):
        parameters = {
            "rope_type": "llama3",
            "factor": largest,
            "low_freq_factor": _LLAMA3_LOW,
            "high_freq_factor": _LLAMA3_HIGH,
            "original_max_position_embeddings": _LLAMA3_CONTEXT,
        }
    else:  # LongRoPE takes any factors, and with these settings does nothing else.
        parameters = {
            "rope_type": "longrope",
            "short_factor": factors.tolist(),
            "long_factor": factors.tolist(),
            "factor": 1.0,
            "attention_factor": 1.0,
            "original_max_position_embeddings": context,
        }
    return settings | {"rope_parameters": parameters | {"rope_theta": theta}}


def _llama3_factors(largest: float, theta: float, pairs: int) -> Tensor:
    frequencies = theta ** (-torch.arange(pairs, dtype=torch.float64) / pairs)
    turns = _LLAMA3_CONTEXT * frequencies / (2 * math.pi)
    kept = ((turns - _LLAMA3_LOW) / (_LLAMA3_HIGH - _LLAMA3_LOW)).clamp(0, 1)
    return 1 / (kept + (1 - kept) / largest)


def _scaling(metadata: Metadata, prefix: str, context: int) -> dict[str, Any]:
    neutral = ["attn_factor"] if metadata.get(prefix + "attn_factor", 1) == 1 else []
    metadata.refuse_unknown(prefix, {prefix + key for key in (*_SCALING_KEYS, *neutral)})
    kind = metadata.choice(prefix + "type", ("none", "linear", "yarn"), default="linear")
    if kind == "none" or metadata.get(prefix + "factor", 0) in (0, 1):  # 0 stands for "unset".
        return {"rope_type": "default"}
    parameters = {"rope_type": kind, "factor": metadata.number(prefix + "factor", above=1)}
    if kind == "yarn":
        original = metadata.integer(prefix + "original_context_length", 1, MAX_INT32, context)
        parameters |= {
            "original_max_position_embeddings": original,
            "beta_fast": metadata.number(prefix + "yarn_beta_fast", above=1e-6, default=32.0),
            "beta_slow": metadata.number(prefix + "yarn_beta_slow", above=1e-6, default=1.0),
        }
    return parameters
