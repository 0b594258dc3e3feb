"""`save_pretrained` for a model with packed layers, however they got there."""

import inspect
import re
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...models import manifest_of, needs_manifest, stored_metadata, stored_tensors
from .quantizer import PackedQuantizer, mark, unmark

_STAGING = ".saving-"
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

    folder = Path(options["save_directory"]).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(
        prefix=_STAGING, dir=folder, ignore_cleanup_errors=True
    ) as own:
        options["save_directory"] = staged = Path(own, folder.name)  # it names a Hub repository
        stock(*call.args, **call.kwargs)
        if any(staged.glob("*.safetensors")):  # Only one process of a group writes.
            _put_in_place(staged, folder, options.get("variant"))
    return None


def _put_in_place(staged: Path, folder: Path, variant: str | None) -> None:
    """At any moment the folder opens as the old model, as the new one, or not at all."""
    dot = f".{variant}" if variant else ""
    entries = [f"model{dot}.safetensors", f"model.safetensors.index{dot}.json"]
    shard = re.compile(rf"model{re.escape(dot)}-\d+-of-\d+\.safetensors")
    for name in (*entries, *(path.name for path in folder.iterdir() if shard.fullmatch(path.name))):
        (folder / name).unlink(missing_ok=True)
    for path in sorted(staged.iterdir(), key=lambda path: path.name in entries):
        path.replace(folder / path.name)
    for abandoned in folder.glob(f"{_STAGING}*"):
        shutil.rmtree(abandoned, ignore_errors=True)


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
