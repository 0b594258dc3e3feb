"""Finds the transformers model inside what peft, torch or sentence-transformers put around it."""

import copy
from typing import Any

from torch import nn

from ..._core.text import quoted
from ..extras import import_extra

# Whoever runs the file normalizes its vectors, or not.
_HELD_MODULES = ("SentenceTransformer", "CrossEncoder", "Transformer", "Pooling", "Normalize")


def inner_model(outer: nn.Module) -> tuple[Any, Any]:
    """The model; and a copy of its config, with the `pooling_mode` of what is around it."""
    kind = import_extra("transformers", "writing a GGUF file").PreTrainedModel
    modules: list[Any] = list(outer.modules()) if isinstance(outer, nn.Module) else []
    if (model := next((each for each in modules if isinstance(each, kind)), None)) is None:
        raise TypeError(f"model must be a transformers model, got {type(outer).__name__}")
    own = set(model.parameters())
    for name, parameter in outer.named_parameters():
        if parameter not in own:
            raise ValueError(f"{quoted(name)} is outside the {type(model).__name__}")
    config = copy.deepcopy(model.config)
    for module in modules:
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
    return model, config
