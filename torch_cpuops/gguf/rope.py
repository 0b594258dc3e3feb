"""A file's rotary keys and frequency factors, and transformers' `rope_parameters`."""

import math
from typing import Any

import torch
from torch import Tensor

from .keys import Row, Settings, SettingTensor, Source, neutral
from .metadata import MAX_INT32

_BASE, _SIZE, _SCALING = "rope.freq_base", "rope.dimension_count", "rope.scaling."
ORIGINAL_CONTEXT, ATTENTION_FACTOR = _SCALING + "original_context_length", _SCALING + "attn_factor"
_SCALING_KEYS = (
    *("type", "factor", "original_context_length", "finetuned", "attn_factor"),
    *("yarn_beta_fast", "yarn_beta_slow", "yarn_truncate"),
    # The converter writes this for two settings that mean different things. llama.cpp ignores it.
    "yarn_attn_factor",
)
# What Llama 3.1 to 3.3 have, beside a `factor` of their own.
_LLAMA3_CONTEXT, _LLAMA3_LOW, _LLAMA3_HIGH = 8192, 1.0, 4.0


def head_size(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _read_rope(file: Source, settings: Settings) -> Settings:
    scaling = _scaling(file, settings["max_position_embeddings"])
    theta = file.number(_BASE, above=1, default=10000.0)
    return {"rope_parameters": scaling | {"rope_theta": theta}}


def _write_rope(config: Any) -> dict[str, Any]:
    return rope_keys(config.rope_parameters, config.max_position_embeddings)


def rope_keys(parameters: dict[str, Any], context: int) -> dict[str, Any]:
    scaling: dict[str, Any] = {}
    if (kind := parameters["rope_type"]) in ("linear", "yarn"):
        original = parameters.get("original_max_position_embeddings", context)
        scaling = {"type": kind, "factor": float(parameters["factor"] or context / original)}
    if kind == "yarn":
        scaling["original_context_length"] = original
        betas = (name for name in ("beta_fast", "beta_slow") if parameters.get(name))
        scaling |= {f"yarn_{name}": float(parameters[name]) for name in betas}
        if (magnitude := parameters.get("attention_factor")) is not None:
            scaling["attn_factor"] = magnitude / _yarn_magnitude(scaling["factor"])
        if not parameters.get("truncate", True):
            scaling["yarn_truncate"] = False
    return {_BASE: float(parameters["rope_theta"])} | {_SCALING + k: v for k, v in scaling.items()}


def _rotary_size(file: Source, least: int, head: int) -> int:
    size = file.integer(_SIZE, least, head, default=head)
    if size % 2:
        raise ValueError(f"key '{file.key(_SIZE)}' is {size}; expected an even number")
    return size


def _read_whole_rotary(file: Source, settings: Settings) -> Settings:
    _rotary_size(file, settings["head_dim"], settings["head_dim"])
    return {}


def _read_partial_rotary(file: Source, settings: Settings) -> Settings:
    head = settings["head_dim"]
    size = _rotary_size(file, 2, head)
    share = size / head
    if int(head * share) != size:  # transformers rounds this product down.
        share = (size + 0.5) / head
    return {"rope_parameters": settings["rope_parameters"] | {"partial_rotary_factor": share}}


def _write_partial_rotary(config: Any) -> dict[str, Any]:
    return {_SIZE: int(head_size(config) * config.rope_parameters.get("partial_rotary_factor", 1))}


def _with_factors(settings: Settings, name: str, factors: Tensor) -> Settings:
    """`settings`, with each rotary frequency divided by its entry in the tensor `name`."""
    parameters, context = settings["rope_parameters"], settings["max_position_embeddings"]
    pairs, theta = settings["head_dim"] // 2, parameters["rope_theta"]
    checked_factors(name, factors, pairs)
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


def _factors(config: Any) -> Tensor | None:
    parameters = config.rope_parameters
    if parameters["rope_type"] == "longrope":
        return torch.tensor(parameters["short_factor"])
    if parameters["rope_type"] != "llama3":
        return None
    names = "original_max_position_embeddings", "low_freq_factor", "high_freq_factor"
    largest, theta, *band = (parameters[name] for name in ("factor", "rope_theta", *names))
    return _llama3_factors(largest, theta, head_size(config) // 2, *band)


def _llama3_factors(
    largest: float,
    theta: float,
    pairs: int,
    context: int = _LLAMA3_CONTEXT,
    low: float = _LLAMA3_LOW,
    high: float = _LLAMA3_HIGH,
) -> Tensor:
    frequencies = theta ** (-torch.arange(pairs, dtype=torch.float64) / pairs)
    turns = context * frequencies / (2 * math.pi)
    kept = ((turns - low) / (high - low)).clamp(0, 1)
    return 1 / (kept + (1 - kept) / largest)


def _scaling(file: Source, context: int) -> dict[str, Any]:
    known = (*(_SCALING + key for key in _SCALING_KEYS), *file.claimed)
    file.metadata.refuse_unknown(file.key(_SCALING), {file.key(key) for key in known})
    kind = file.metadata.choice(file.key(_SCALING + "type"), ("none", "linear", "yarn"), "linear")
    parameters: dict[str, Any] = {"rope_type": "default"}
    if kind != "none" and file.get(_SCALING + "factor", 0) not in (0, 1):  # 0 stands for "unset".
        parameters = {"rope_type": kind, "factor": file.number(_SCALING + "factor", above=1)}
    if parameters["rope_type"] == "yarn":
        return parameters | _yarn(file, parameters["factor"], context)
    neutral({ATTENTION_FACTOR: (1,)}).read(file, {})
    return parameters


def _yarn(file: Source, factor: float, context: int) -> dict[str, Any]:
    parameters = {
        "original_max_position_embeddings": file.integer(ORIGINAL_CONTEXT, 1, MAX_INT32, context),
        "beta_fast": file.number(_SCALING + "yarn_beta_fast", above=1e-6, default=32.0),
        "beta_slow": file.number(_SCALING + "yarn_beta_slow", above=1e-6, default=1.0),
    }
    if (gain := file.number(ATTENTION_FACTOR, above=0, default=1.0)) != 1:
        parameters["attention_factor"] = gain * _yarn_magnitude(factor)
    if not file.flag(_SCALING + "yarn_truncate", default=True):
        parameters["truncate"] = False
    return parameters


def _yarn_magnitude(factor: float) -> float:
    return 1 + 0.1 * math.log(factor)


def checked_factors(name: str, factors: Tensor, pairs: int) -> Tensor:
    if factors.shape != (pairs,) or factors.min() <= 0:
        raise ValueError(f"tensor '{name}' must hold {pairs} positive factors")
    return factors


ROPE = Row((_BASE,), _read_rope, _write_rope)
# One of these follows it.
WHOLE_ROTARY = Row((_SIZE,), _read_whole_rotary, lambda config: {_SIZE: head_size(config)})
PARTIAL_ROTARY = Row((_SIZE,), _read_partial_rotary, _write_partial_rotary)
ROPE_FACTORS = SettingTensor(_with_factors, _factors)
