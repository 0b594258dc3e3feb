"""The sampling settings that a file's publisher recommends."""

import warnings

from .metadata import Metadata
from .text import quoted

# By the names of `GenerationConfig`.
RANGES = {
    "temperature": (0, 100),
    "top_k": (0, 1 << 31),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 100),
}
_KEYS = {"temperature": "temp", "repetition_penalty": "penalty_repeat"}


def read_sampling(metadata: Metadata) -> dict[str, float]:
    """A bad value does not make the model unusable, so it only gives a warning."""
    settings = {}
    for name, (low, high) in RANGES.items():
        key = f"general.sampling.{_KEYS.get(name, name)}"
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
    return settings


def generation_settings(sampling: dict[str, float]) -> dict[str, float]:
    """transformers applies the filters only with `do_sample`, and refuses them without."""
    penalty = {name: value for name, value in sampling.items() if name == "repetition_penalty"}
    if sampling == penalty or sampling.get("temperature") == 0:
        return penalty
    return {**sampling, "do_sample": True}
