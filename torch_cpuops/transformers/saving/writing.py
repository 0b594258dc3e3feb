"""`save_pretrained` for a model with packed layers, however they got there."""

import inspect
from collections.abc import Callable
from typing import Any

from ...models import (
    manifest_of,
    needs_manifest,
    replacing_model_in,
    stored_metadata,
    stored_tensors,
)
from .quantizer import PackedQuantizer, mark, unmark

_KNOWN_HOMES = ("torch.", "torch_cpuops.", "transformers.models.")


def save_pretrained(stock: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    if not needs_manifest(model):
        unmark(model.config)
        return stock(model, *args, **kwargs)
    if getattr(model, "_hf_peft_config_loaded", False):  # only the adapter is saved
        return stock(model, *args, **kwargs)
    call = inspect.signature(stock).bind(model, *args, **kwargs)
    options = call.arguments
    if options.get("distributed_checkpoint"):
        raise ValueError("a packed model is saved as safetensors: leave distributed_checkpoint out")
    _check_no_other_quantizer(model)
    manifest = manifest_of(model)
    tensors = stored_tensors(model, manifest, options.get("state_dict"))
    mark(model.config)

    # transformers takes the tensors and their metadata from a model's quantizer.
    options["self"] = saved = object.__new__(type(model))
    vars(saved).update(
        vars(model),
        hf_quantizer=PackedQuantizer.saving(tensors, stored_metadata(manifest, tensors)),
    )
    options["save_original_format"] = False  # which would cut blocks up as if they were dense

    with replacing_model_in(options["save_directory"], options.get("variant")) as staged:
        options["save_directory"] = staged
        stock(*call.args, **call.kwargs)
    return None


def _check_no_other_quantizer(model: Any) -> None:
    """A config names one method, so the layers of another would come back as stock ones."""
    if not getattr(model, "is_quantized", False):
        return
    for name, module in model.named_modules():
        is_known = type(module).__module__.startswith(_KNOWN_HOMES)
        is_added = name.endswith(".rms_norm")  # which BitNet's layers bring with them
        has_tensors = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
        if has_tensors and (is_added or not is_known):
            raise ValueError(
                f"{name} is a {type(module).__name__} of another quantization method, which "
                "cannot be saved beside packed layers: use torch.save"
            )
