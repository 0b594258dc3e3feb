"""Refuses a save by a library whose loader would build dense layers, and find no weights."""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch import nn

from ..._core.when_imported import when_imported
from ..._core.wrapping import wrap
from ...packed import PackedModule

# Each module, its classes, and the method with which they save.
_SAVERS = {
    "diffusers.models.modeling_utils": (["ModelMixin"], "save_pretrained"),
    "diffusers.pipelines.pipeline_utils": (["DiffusionPipeline"], "save_pretrained"),
    "huggingface_hub.hub_mixin": (["PyTorchModelHubMixin"], "save_pretrained"),
    "sentence_transformers": (["SentenceTransformer", "SparseEncoder", "CrossEncoder"], "save"),
}


def _guard(module: str) -> None:
    names, method = _SAVERS[module]
    for name in names:
        wrap(getattr(sys.modules[module], name, None), method, partial(_save_unless_packed, name))


def _save_unless_packed(
    saver: str, stock: Callable[..., Any], model: Any, *args: Any, **kwargs: Any
) -> Any:
    is_users_class = saver == "PyTorchModelHubMixin"  # which may build packed layers itself
    parts = {"": model} if isinstance(model, nn.Module) else getattr(model, "components", {})
    # The others leave a transformers model among their parts to save itself.
    delegates = saver not in ("ModelMixin", "PyTorchModelHubMixin")
    for path, part in parts.items():
        for name, layer in _packed_layers(part, path, delegates):
            if layer.replaces_dense or not is_users_class:
                raise ValueError(
                    f"{name} is packed, and {saver} could not load it again. Leave it dense with "
                    "quantize's skip, save the model before packing it, or use torch.save"
                )
    return stock(model, *args, **kwargs)


def _packed_layers(module: Any, path: str, delegates: bool) -> Iterator[tuple[str, PackedModule]]:
    pretrained: Any = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    if isinstance(module, PackedModule):
        yield path, module
    elif isinstance(module, nn.Module) and not (delegates and isinstance(module, pretrained)):
        for name, child in module.named_children():
            yield from _packed_layers(child, f"{path}.{name}".lstrip("."), delegates)


for _module in _SAVERS:
    when_imported(_module, partial(_guard, _module))
