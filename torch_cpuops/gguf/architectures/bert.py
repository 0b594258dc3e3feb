"""BERT, as an embedding model or as a reranker."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ..keys import Row, Settings, Source, number
from ..settings import DENSE_MLP, HEADS_KEY, MAX_WIDTH, SIZES
from .common import Architecture
from .pooling import POOLING, RANKING, is_ranker

_CAUSAL, _TYPES, _POOLER = "attention.causal", "token_types.weight", "cls.weight"


def _read_encoder(file: Source, settings: Settings) -> Settings:
    if file.flag(_CAUSAL, default=True):
        raise ValueError(f"key '{file.key(_CAUSAL)}' must be false")
    heads, hidden = settings["num_attention_heads"], settings["hidden_size"]
    file.check_divides(HEADS_KEY, heads, "embedding_length", hidden)
    file.integer("context_length", 1, MAX_WIDTH)  # It sizes buffers, before any shape is checked.
    if _TYPES not in file.tensors:
        raise ValueError(f"tensor '{_TYPES}' is missing")
    types = min(max(file.tensors[_TYPES][0], 1), MAX_WIDTH) if file.tensors[_TYPES][1:] else 1
    return {"type_vocab_size": types, "has_pooler": _POOLER in file.tensors}


def _write_encoder(config: Any) -> dict[str, Any]:
    return {_CAUSAL: False, "tokenizer.ggml.token_type_count": config.type_vocab_size}


def _complete(model: Any) -> None:
    embeddings = model.base_model.embeddings
    embeddings.position_ids = torch.arange(model.config.max_position_embeddings, device="cpu")[None]
    embeddings.token_type_ids = torch.zeros_like(embeddings.position_ids)
    if model.config.has_pooler:
        return
    if model is model.base_model:
        model.pooler = None
        return
    model.bert.pooler.dense, model.bert.pooler.activation = nn.Identity(), nn.Identity()
    warnings.warn(
        f"this reranker has no '{_POOLER}', which llama.cpp's converter drops from a BERT. "
        "It gives llama.cpp's scores, but not the original's: write that with save_gguf",
        stacklevel=2,
    )


def _names(modules: Mapping[str, str]) -> dict[str, str]:
    kinds = "weight", "bias"
    return {f"{path}.{kind}": f"{name}.{kind}" for path, name in modules.items() for kind in kinds}


_OUTER = {
    "embeddings.word_embeddings": "token_embd",
    "embeddings.position_embeddings": "position_embd",
    "embeddings.token_type_embeddings": "token_types",
    "embeddings.LayerNorm": "token_embd_norm",
    "pooler.dense": "cls",
}
_LAYER = {
    "attention.self.query": "attn_q",
    "attention.self.key": "attn_k",
    "attention.self.value": "attn_v",
    "attention.output.dense": "attn_output",
    "attention.output.LayerNorm": "attn_output_norm",
    "intermediate.dense": "ffn_up",
    "output.dense": "ffn_down",
    "output.LayerNorm": "layer_output_norm",
}
_ENCODER = (
    *(*SIZES, DENSE_MLP),
    number("attention.layer_norm_epsilon", "layer_norm_eps"),
    Row((_CAUSAL,), _read_encoder, _write_encoder),
)

EMBEDDER = Architecture(
    name="bert",
    model_type="bert",
    keys=(*_ENCODER, POOLING),
    task="embedding",
    layers="encoder.layer",
    outer_names=_names(_OUTER),
    layer_names=_names(_LAYER),
    complete=_complete,
    has_optional_biases=True,
    unused_fields=("has_pooler",),
)
RANKER = replace(
    EMBEDDER,
    applies=is_ranker,
    keys=(*_ENCODER, RANKING),
    task="ranking",
    layers="bert.encoder.layer",
    outer_names=_names({f"bert.{k}": v for k, v in _OUTER.items()} | {"classifier": "cls.output"}),
)
