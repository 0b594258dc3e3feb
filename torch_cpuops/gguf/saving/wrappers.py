"""Finds the transformers model inside what peft, torch or sentence-transformers put around it."""

import copy
from typing import Any

import torch
from torch import nn

from ..._core.text import quoted
from ..extras import import_extra

# Whoever runs the file normalizes its vectors, or not.
_HELD_MODULES = ("SentenceTransformer", "CrossEncoder", "Transformer", "Pooling", "Normalize")
# Given text alone, these run their decoder and their head, and nothing else.
_MULTIMODAL_TYPES = ("gemma3", "gemma4", "gemma4_unified", "mistral3", "qwen3_5", "qwen3_5_moe")


def inner_model(outer: nn.Module) -> Any:
    kind = import_extra("transformers", "writing a GGUF file").PreTrainedModel
    modules = outer.modules() if isinstance(outer, nn.Module) else ()
    if (model := next((each for each in modules if isinstance(each, kind)), None)) is None:
        raise TypeError(f"model must be a transformers model, got {type(outer).__name__}")
    own = set(model.parameters())
    for name, parameter in outer.named_parameters():
        if parameter not in own:
            raise ValueError(f"{quoted(name)} is outside the {type(model).__name__}")
    return model


def text_model(model: Any) -> Any:
    """Of one that also takes images or sound, a causal LM that shares its modules."""
    if model.config.model_type not in _MULTIMODAL_TYPES or model.get_output_embeddings() is None:
        return model
    config = copy.deepcopy(model.config.get_text_config())
    with torch.device("meta"):
        text = import_extra("transformers").AutoModelForCausalLM.from_config(config)
    text.model, text.lm_head = model.get_decoder(), model.lm_head
    text.generation_config = model.generation_config
    return text


def pooled_config(outer: Any, model: Any) -> Any:
    """A copy of the model's config, with the `pooling_mode` of what is around it."""
    config = copy.deepcopy(model.config)
    for module in outer.modules():
        if not type(module).__module__.startswith("sentence_transformers."):
            continue
        if (name := type(module).__name__) not in _HELD_MODULES:
            raise ValueError(f"GGUF has no place for sentence-transformers' {name}")
        if prompt := getattr(module, "default_prompt_name", None):
            raise ValueError(f"GGUF has no place for the default prompt {quoted(prompt)}")
        if name == "Pooling":
            if not module.include_prompt and module.pooling_mode != "lasttoken":
                raise ValueError("GGUF has no place for a pooling without include_prompt")
            config.pooling_mode = module.pooling_mode
    return config
