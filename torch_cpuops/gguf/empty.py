"""Builds the transformers model that a file's keys describe, without its weights."""

from typing import Any

import torch

from ..packed import put_layer
from .architectures import Architecture
from .extras import import_extra
from .keys import Settings

_AUTO_CLASSES = {
    "generation": "AutoModelForCausalLM",
    "embedding": "AutoModel",
    "ranking": "AutoModelForSequenceClassification",
}


def empty_model(architecture: Architecture, settings: Settings) -> Any:
    """Its parameters are on the meta device, where they take no memory."""
    transformers = import_extra("transformers")
    # Their defaults name another vocabulary's.
    no_tokens = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
    config = transformers.AutoConfig.for_model(architecture.model_type, **no_tokens | settings)
    model = meta_model(architecture, config)
    if (rotary := getattr(model.base_model, "rotary_emb", None)) is not None:
        put_layer(model.base_model, "rotary_emb", type(rotary)(model.config))
    architecture.complete(model)
    for module in model.modules():
        if hasattr(module, "scalar_embed_scale"):  # Gemma's embeddings keep it in a buffer too.
            module.embed_scale = torch.tensor(module.scalar_embed_scale, device="cpu")
    return model


def meta_model(architecture: Architecture, config: Any) -> Any:
    with torch.device("meta"):
        return getattr(import_extra("transformers"), _AUTO_CLASSES[architecture.task]).from_config(
            config
        )
