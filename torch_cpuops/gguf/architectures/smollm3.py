"""SmolLM3: a Llama whose every fourth layer has no rotary embedding."""

from dataclasses import replace

from ..keys import Row, Settings, Source
from . import llama

_PATTERN = "attention.rope_pattern"


def _read_rotary_layers(file: Source, settings: Settings) -> Settings:
    layers = settings["num_hidden_layers"]
    rotates = [int((layer + 1) % 4 != 0) for layer in range(layers)]
    if file.get(_PATTERN) is not None and file.per_layer(_PATTERN, layers) != rotates:
        raise ValueError(f"key '{file.key(_PATTERN)}' must be false in each fourth layer alone")
    return {"no_rope_layers": rotates}


ARCHITECTURE = replace(
    llama.ARCHITECTURE,
    name="smollm3",
    model_type="smollm3",
    keys=(*llama.ARCHITECTURE.keys, Row((_PATTERN,), _read_rotary_layers)),
    setting_tensors={},
)
