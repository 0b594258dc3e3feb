"""Llama and its relatives, such as SmolLM2."""

from typing import Any

import torch
from torch import Tensor

from ..keys import Row, Settings, Source
from ..rope import ROPE_FACTORS, head_size
from ..settings import DECODER, HEADS_KEY
from .common import Architecture


def _read_biases(file: Source, settings: Settings) -> Settings:
    heads, hidden = settings["num_attention_heads"], settings["hidden_size"]
    file.check_divides(HEADS_KEY, heads, "embedding_length", hidden)
    biases = [name for name in file.tensors if name.endswith(".bias")]
    return {
        "attention_bias": any(".attn_" in name for name in biases),
        "mlp_bias": any(".ffn_" in name for name in biases),
    }


def _halves_apart(heads: int, size: int) -> Tensor:
    """The file has a rotary pair side by side; transformers has it half a head apart."""
    return torch.arange(heads * size).view(heads, -1, 2).transpose(1, 2).flatten()


def _query_order(config: Any) -> Tensor:
    return _halves_apart(config.num_attention_heads, head_size(config))


def _key_order(config: Any) -> Tensor:
    return _halves_apart(config.num_key_value_heads, head_size(config))


BIASES = Row((), _read_biases)

ARCHITECTURE = Architecture(
    name="llama",
    model_type="llama",
    keys=(*DECODER, BIASES),
    row_orders={
        "attn_q.weight": _query_order,
        "attn_q.bias": _query_order,
        "attn_k.weight": _key_order,
        "attn_k.bias": _key_order,
    },
    setting_tensors={"rope_freqs.weight": ROPE_FACTORS},
    has_optional_biases=True,
)
