"""Turns the stock model that `from_pretrained` builds into the packed one that was saved.

transformers loads the dense tensors. Until it has, the stock layers stay in place with weights that
it does not see, since a model's `_init_weights` may name them.
"""

import re
from collections.abc import Collection
from typing import Any

import torch
from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import PrefixChange

from ...models import (
    PACKED_KEY,
    Checkpoint,
    Manifest,
    StoredLayers,
    TileValueHeads,
    listed,
    matrix_name,
)
from ...packed import Kind, put_layer, tie_shared_matrices


class Rebuilding:
    def __init__(self, model: Any, checkpoint: Checkpoint, manifest: Manifest) -> None:
        self._model, self._checkpoint, self.manifest = model, checkpoint, manifest
        self._is_saved_class = type(model).__name__ in (model.config.architectures or ())
        self._ignored_keys = model._keys_to_ignore_on_load_unexpected
        self.keeps_dtypes = manifest.dtype == str(model.config.dtype)
        self._saved_names: dict[str, str] = {}  # by the name in this model
        self._layers = StoredLayers(checkpoint, manifest)
        self._ties = model.all_tied_weights_keys
        # These find a text model in the folder of a multimodal one.
        conversions = [] if self._is_saved_class else get_model_conversion_mapping(model)
        self.renamings = [each for each in conversions if isinstance(each, PrefixChange)]

    def prepare(self) -> None:
        model, manifest = self._model, self.manifest
        modules = dict(model.named_modules())
        for name, heads in manifest.tiled_heads.items():
            if name not in manifest.layers and (place := self._place(name, modules)) is not None:
                put_layer(model, place, nn.Sequential(TileValueHeads(*heads), modules[place]))
        modules = dict(model.named_modules(remove_duplicate=False))
        matrices: set[str] = set()
        hidden: set[str] = set()
        for name in manifest.layers:
            if (place := self._place(name, modules)) is not None:
                dense = modules[place]
                kind = self._layers.kind(name, dense)
                matrices |= {matrix_name(name, kind.key_prefix(m)) for m in kind.matrices(dense)}
                hidden |= {f"{place}.{weight}" for weight in kind.weight_names(dense)}
                _hide_weights(dense, kind)
                self._saved_names[place] = name
            elif self._is_saved_class:
                raise ValueError(f"the checkpoint has a packed {name}, but the model has none")
        model.all_tied_weights_keys = {k: v for k, v in self._ties.items() if not {k, v} & hidden}
        ours = [PACKED_KEY, *([re.escape(manifest.placeholder)] if manifest.placeholder else [])]
        model._keys_to_ignore_on_load_unexpected = {*(self._ignored_keys or ()), *ours}
        self._check_keys()
        unused = manifest.layers.keys() - self._saved_names.values()
        self._checkpoint.check_packed_keys(matrices, unused)

    def finish(self, dtype: torch.dtype) -> None:
        # They lie in the file at any address, and a dense product's rounding depends on that.
        for parameter in self._model.parameters():
            parameter.data = parameter.data.clone()
        packed: dict[nn.Module, nn.Module] = {}  # a layer with several names stays one
        stock = {place: self._model.get_submodule(place) for place in self._saved_names}
        for place, name in self._saved_names.items():
            try:
                if (dense := stock[place]) not in packed:
                    packed[dense] = self._layers.build(name, dense, dtype, self.keeps_dtypes)
                    packed[dense].training = dense.training
            except (TypeError, ValueError) as error:
                raise ValueError(f"the packed {name} cannot be loaded: {error}") from None
            put_layer(self._model, place, packed[dense])
        model = self._model
        model._keys_to_ignore_on_load_unexpected = self._ignored_keys
        tie_shared_matrices(model)
        for target, source in self._ties.items():
            if model.get_parameter_or_buffer(target) is model.get_parameter_or_buffer(source):
                model.all_tied_weights_keys[target] = source

    def _place(self, name: str, known: Collection[str]) -> str | None:
        """A model without a head has the names of one with a head, less a prefix."""
        for renaming in self.renamings:
            name, _ = renaming.rename_source_key(name)
        prefix = f"{self._model.base_model_prefix}."
        return next(
            (n for n in (name, name.removeprefix(prefix), prefix + name) if n in known), None
        )

    def _check_keys(self) -> None:
        """transformers would only warn, and leave random weights."""
        model = self._model
        expected = model.state_dict().keys()
        places = {key: self._place(key, expected) for key in self._checkpoint.file_of}
        ties, found = model.all_tied_weights_keys, set(places.values())
        found |= {source for target, source in ties.items() if target in found}
        found |= {target for target, source in ties.items() if source in found}
        missing = _unmatched(expected - found, model._keys_to_ignore_on_load_missing)
        if missing := [key for key in missing if not self._is_new_head(key)]:
            saved = ", ".join(model.config.architectures or ["model"])
            raise ValueError(
                f"{type(model).__name__} needs {listed(missing)}, which the saved {saved} lacks"
            )
        spare = {key for key, place in places.items() if place is None}
        unexpected = _unmatched(spare, model._keys_to_ignore_on_load_unexpected)
        if unexpected and self._is_saved_class:
            raise ValueError(f"the model has no place for the checkpoint's {listed(unexpected)}")

    def _is_new_head(self, key: str) -> bool:
        """A classifier on a saved language model starts untrained, as on any checkpoint."""
        model = self._model
        is_outside = model.base_model is not model and not key.startswith(
            f"{model.base_model_prefix}."
        )
        return is_outside and not self._is_saved_class and model.get_output_embeddings() is None


def _hide_weights(dense: Any, kind: Kind) -> None:
    for name in kind.weight_names(dense):
        if name in dense._parameters:
            vars(dense)[name] = dense._parameters.pop(name).detach().to("meta")
    for name, like in kind.renamed(dense).items():
        dense.register_parameter(name, nn.Parameter(like.contiguous()))


def _unmatched(keys: set[str], patterns: Collection[str] | None) -> list[str]:
    return sorted(key for key in keys if not any(re.search(p, key) for p in patterns or ()))
