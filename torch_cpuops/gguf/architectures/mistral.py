"""Mistral's models. All but the latest are stored as `llama`, which has no window."""

from dataclasses import replace
from typing import Any

from ..keys import Row, Settings, Source, fixed, neutral
from ..metadata import MAX_INT32
from ..rope import ATTENTION_FACTOR, ORIGINAL_CONTEXT
from ..settings import DECODER
from . import llama
from .common import FUSED_QKV, LAYER_NAMES
from .mixture import MERGED_STACKS, MIXTURE_NAMES, STACK_VIEWS, routing

_TEMPERATURE, _LOG_MULTIPLIER = "attention.temperature_scale", "rope.scaling.yarn_log_multiplier"


def _read_log_multiplier(file: Source, settings: Settings) -> Settings:
    rope = settings["rope_parameters"]
    if rope["rope_type"] != "yarn" or file.get(_LOG_MULTIPLIER, 0) == 0:
        return {}
    neutral({ATTENTION_FACTOR: (1,)}).read(file, settings)
    multiplier = file.number(_LOG_MULTIPLIER, above=0)
    return {"rope_parameters": rope | {"mscale": 1.0, "mscale_all_dim": multiplier}}


def _write_log_multiplier(config: Any) -> dict[str, Any]:
    multiplier = config.rope_parameters.get("mscale_all_dim")
    return {_LOG_MULTIPLIER: float(multiplier)} if multiplier else {}


def _read_temperature(file: Source, settings: Settings) -> Settings:
    step = file.integer(ORIGINAL_CONTEXT, 1, MAX_INT32, settings["max_position_embeddings"])
    beta = file.number(_TEMPERATURE, above=0)
    scale = {"llama_4_scaling_beta": beta, "original_max_position_embeddings": step}
    return {"rope_parameters": settings["rope_parameters"] | scale}


def _write_temperature(config: Any) -> dict[str, Any]:
    rope = config.rope_parameters
    beta, step = rope["llama_4_scaling_beta"], rope["original_max_position_embeddings"]
    return {_TEMPERATURE: float(beta), ORIGINAL_CONTEXT: step}


# Such a file is read as a Llama, which computes the same.
MISTRAL = replace(
    llama.ARCHITECTURE,
    model_type="mistral",
    applies=lambda file: False,
    keys=(*DECODER, fixed(sliding_window=None)),
)
MIXTRAL = replace(
    MISTRAL,
    model_type="mixtral",
    applies=lambda file: bool(file.get("expert_count")),
    keys=(*MISTRAL.keys, *routing("num_local_experts")),
    layer_names={**LAYER_NAMES, **MIXTURE_NAMES},
    views=STACK_VIEWS,
    merged={**FUSED_QKV, **MERGED_STACKS},
)
MISTRAL3 = replace(
    MISTRAL,
    name="mistral3",
    applies=lambda file: not file.get(_TEMPERATURE),
    keys=(*MISTRAL.keys, Row((_LOG_MULTIPLIER,), _read_log_multiplier, _write_log_multiplier)),
)
# Its queries grow with the position.
MINISTRAL3 = replace(
    MISTRAL3,
    model_type="ministral3",
    applies=lambda file: True,
    keys=(*MISTRAL3.keys, Row((_TEMPERATURE,), _read_temperature, _write_temperature)),
)
