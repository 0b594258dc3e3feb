"""Builds the transformers model that a file's keys describe, without its weights."""

from typing import Any

import torch

from ..packed import put_layer
from .architectures import Architecture
from .extras import import_extra
from .keys import Settings


def empty_model(architecture: Architecture, settings: Settings) -> Any:
    """Its parameters are on the meta device, where they take no memory."""
    transformers = import_extra("transformers")
    no_tokens = {"bos_token_id": None, "eos_token_id": None}  # Defaults name another vocabulary's.
    config = transformers.AutoConfig.for_model(architecture.model_type, **no_tokens | settings)
    with torch.device("meta"):
        model = getattr(transformers, architecture.auto_class).from_config(config)
    put_layer(model, "model.rotary_emb", type(model.model.rotary_emb)(model.config))
    return model
