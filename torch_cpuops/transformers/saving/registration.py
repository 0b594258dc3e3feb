"""Introduces packed models to transformers, which is imported only here and when needed."""

import importlib
import sys
from typing import Any

from torch import nn

from ...packed import AFTER_REPLACING
from ..releases import is_tested_release, loaded_release, warn_once
from .manifest import accept_stored_tensors, needs_manifest


def register() -> None:
    """Lets `from_pretrained` open a saved packed model. `load_gguf` and `quantize` call it."""
    try:
        importlib.import_module(".quantizer", __package__)
    except ImportError as error:
        raise ImportError(
            "saving and loading packed models needs transformers 5.27 or later: "
            "install torch-cpuops with its `transformers` extra"
        ) from error


def allow_saving(model: nn.Module) -> None:
    """Gives the quantizer to each transformers model in `model` that has packed layers."""
    if loaded_release() is None:
        return
    try:
        register()
    except ImportError:
        if is_tested_release():
            raise
        warn_once("from_pretrained cannot rebuild a packed model")
        return
    from .quantizer import PackedConfig, PackedQuantizer

    # If that module is not loaded, there is no such model.
    pretrained: Any = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    part: Any
    for part in model.modules():
        if isinstance(part, pretrained) and needs_manifest(part):
            part.hf_quantizer = PackedQuantizer(PackedConfig())
            hooks = part._load_state_dict_pre_hooks.values()
            if not any(getattr(hook, "hook", None) is accept_stored_tensors for hook in hooks):
                part.register_load_state_dict_pre_hook(accept_stored_tensors)


AFTER_REPLACING.append(allow_saving)  # for `pq2.convert`, which does not fuse
