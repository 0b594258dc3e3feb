"""Llama and its relatives, such as SmolLM2."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from ..metadata import Metadata
from ..settings import check_divides, transformer_settings
from .common import Architecture


def _settings(metadata: Metadata, layers: int, tensors: Collection[str]) -> dict[str, Any]:
    settings = transformer_settings(metadata, "llama")
    heads, hidden = settings["num_attention_heads"], settings["hidden_size"]
    check_divides("llama.attention.head_count", heads, "llama.embedding_length", hidden)
    biases = [name for name in tensors if name.endswith(".bias")]
    return settings | {
        "attention_bias": any(".attn_" in name for name in biases),
        "mlp_bias": any(".ffn_" in name for name in biases),
    }


def _halves_apart(heads: int, head_size: int) -> Tensor:
    """The file has a rotary pair side by side; transformers has it half a head apart."""
    return torch.arange(heads * head_size).view(heads, -1, 2).transpose(1, 2).flatten()


def _query_order(config: Any) -> Tensor:
    return _halves_apart(config.num_attention_heads, config.head_dim)


def _key_order(config: Any) -> Tensor:
    return _halves_apart(config.num_key_value_heads, config.head_dim)


ARCHITECTURE = Architecture(
    model_type="llama",
    settings=_settings,
    row_orders={
        "attn_q.weight": _query_order,
        "attn_q.bias": _query_order,
        "attn_k.weight": _key_order,
        "attn_k.bias": _key_order,
    },
    has_optional_biases=True,
    rope_factors="rope_freqs.weight",
)
