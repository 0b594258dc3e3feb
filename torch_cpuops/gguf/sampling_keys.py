"""The sampling settings that a file's publisher recommends."""

import warnings
from typing import Any

from .._core.text import quoted
from ..runtime import Sampling
from .metadata import Metadata

# The names of `GenerationConfig`, and the file's.
_KEYS = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}
_ABSENT_SAMPLERS = ("mirostat", "xtc_probability", "sequence")


def read_sampling(metadata: Metadata) -> dict[str, float]:
    """A bad value does not make the model unusable, so it only gives a warning."""
    settings = {}
    for name, suffix in _KEYS.items():
        key, (low, high) = f"general.sampling.{suffix}", Sampling.RANGES[name]
        if (value := metadata.get(key)) is None:
            continue
        is_number = type(value) is int or (type(value) is float and name != "top_k")
        if is_number and name in ("temperature", "top_k"):
            value = max(value, 0)  # llama.cpp's "off"
        if is_number and low <= value <= high:
            settings[name] = value if name == "top_k" else float(f"{value:.7g}")  # it was float32
        else:
            problem = f"key {quoted(key)} is {quoted(value)}; expected {low} to {high}"
            warnings.warn(f"{problem}, so it is ignored", stacklevel=2)
    if metadata.get("general.sampling.penalty_last_n") == 0:  # llama.cpp's "off"
        settings.pop("repetition_penalty", None)
    for suffix in _ABSENT_SAMPLERS:
        if metadata.get(key := f"general.sampling.{suffix}"):
            warnings.warn(f"key '{key}' is not supported, so it is ignored", stacklevel=2)
    return settings


def sampling_metadata(generation: Any) -> dict[str, float]:
    """From a `GenerationConfig`, whose filters count only with `do_sample`."""
    names = _KEYS if generation.do_sample else ["repetition_penalty"]
    settings = {"temperature": 1.0} if generation.do_sample else {}
    settings |= {name: x for name in names if (x := getattr(generation, name)) is not None}
    return {
        f"general.sampling.{_KEYS[name]}": int(value) if name == "top_k" else float(value)
        for name, value in settings.items()
    }


def generation_settings(sampling: dict[str, float]) -> dict[str, float]:
    """transformers applies the filters only with `do_sample`, and refuses them without."""
    penalty = {name: value for name, value in sampling.items() if name == "repetition_penalty"}
    if sampling == penalty or sampling.get("temperature") == 0:
        return penalty
    return {**sampling, "do_sample": True}
