"""Granite's dense models: a Llama with four multipliers."""

from dataclasses import replace

from ..keys import Row, Settings, Source, neutral, number
from ..rope import ROPE, WHOLE_ROTARY
from ..settings import DENSE_MLP, HEAD_SIZE, LISTED_KV_HEADS, RMS_NORM, SIZES
from . import llama


def _multiplier(key: str, field: str, is_of_scores: bool = False) -> Row:
    def read(file: Source, settings: Settings) -> Settings:
        if file.get(key, 0) != 0:  # 0 stands for "unset".
            return {field: file.number(key, above=0)}
        return {field: settings["head_dim"] ** -0.5 if is_of_scores else 1.0}

    return number(key, field)._replace(read=read)


ARCHITECTURE = replace(
    llama.ARCHITECTURE,
    name="granite",
    model_type="granite",
    keys=(
        *(*SIZES, LISTED_KV_HEADS, HEAD_SIZE, RMS_NORM, DENSE_MLP, llama.BIASES),
        neutral({"rope.scaling.finetuned": (True,)}),  # Here, false turns the rotation off.
        *(ROPE, WHOLE_ROTARY),
        _multiplier("attention.scale", "attention_multiplier", is_of_scores=True),
        _multiplier("embedding_scale", "embedding_multiplier"),
        _multiplier("residual_scale", "residual_multiplier"),
        number("logit_scale", "logits_scaling"),
    ),
)
