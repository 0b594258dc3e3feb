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

from ...packed import (
    TERNARY,
    PackedEmbedding,
    PackedExperts,
    PackedLinear,
    PackedMatrix,
    tie_shared_matrices,
)
from ...pq2 import PQ2Embedding, PQ2Linear
from ..quantizing import is_transposed_linear
from ..quantizing_experts import is_experts
from ..value_heads import TileValueHeads, tiled_linear
from .checkpoint import Checkpoint, listed
from .manifest import PACKED_KEY, Manifest


class Rebuilding:
    def __init__(self, model: Any, checkpoint: Checkpoint, manifest: Manifest) -> None:
        self._model, self._checkpoint, self.manifest = model, checkpoint, manifest
        self._is_saved_class = type(model).__name__ in (model.config.architectures or ())
        self._ignored_keys = model._keys_to_ignore_on_load_unexpected
        self.keeps_dtypes = manifest.dtype == str(model.config.dtype)
        self._saved_names: dict[str, str] = {}  # by the name in this model
        self._ties = model.all_tied_weights_keys
        # These find a text model in the folder of a multimodal one.
        conversions = [] if self._is_saved_class else get_model_conversion_mapping(model)
        self.renamings = [each for each in conversions if isinstance(each, PrefixChange)]

    def prepare(self) -> None:
        model, manifest = self._model, self.manifest
        modules = dict(model.named_modules())
        for name, heads in manifest.tiled_heads.items():
            if name not in manifest.layers and (place := self._place(name, modules)) is not None:
                model.set_submodule(place, nn.Sequential(TileValueHeads(*heads), modules[place]))
        modules = dict(model.named_modules(remove_duplicate=False))
        for name in manifest.layers:
            if (place := self._place(name, modules)) is not None:
                _hide_weights(modules[place])
                self._saved_names[place] = name
            elif self._is_saved_class:
                raise ValueError(f"the checkpoint has a packed {name}, but the model has none")
        hidden = {f"{place}.weight" for place in self._saved_names}
        model.all_tied_weights_keys = {k: v for k, v in self._ties.items() if not {k, v} & hidden}
        ours = [PACKED_KEY, *([re.escape(manifest.placeholder)] if manifest.placeholder else [])]
        model._keys_to_ignore_on_load_unexpected = {*(self._ignored_keys or ()), *ours}
        self._check_keys()
        self._checkpoint.check_packed_keys(manifest)

    def finish(self, dtype: torch.dtype) -> None:
        # They lie in the file at any address, and a dense product's rounding depends on that.
        for parameter in self._model.parameters():
            parameter.data = parameter.data.clone()
        packed: dict[nn.Module, nn.Module] = {}  # a layer with several names stays one
        stock = {place: self._model.get_submodule(place) for place in self._saved_names}
        for place, name in self._saved_names.items():
            try:
                if (dense := stock[place]) not in packed:
                    packed[dense] = self._packed_layer(name, dense, dtype).train(dense.training)
            except (TypeError, ValueError) as error:
                raise ValueError(f"the packed {name} cannot be loaded: {error}") from None
            self._model.set_submodule(place, packed[dense])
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

    def _packed_layer(self, name: str, dense: Any, dtype: torch.dtype) -> nn.Module:
        checkpoint, settings = self._checkpoint, self.manifest.layers[name]
        if hasattr(dense, "gate_up_proj"):
            stacks = [checkpoint.matrix(f"{name}.{part}_proj") for part in ("gate", "up", "down")]
            _check_shape(stacks[2], dense.down_proj, dense.is_transposed)
            return PackedExperts(*stacks, dtype=dtype, **settings)
        matrix = checkpoint.matrix(self.manifest.ties.get(name, name))
        rotation, is_ternary = checkpoint.rotation(name), matrix.format == TERNARY
        _check_shape(matrix, dense.weight, is_transposed_linear(dense))
        if isinstance(dense, nn.Embedding):
            embedding = PQ2Embedding if is_ternary else PackedEmbedding
            if self.keeps_dtypes:
                dtype = getattr(torch, settings["dtype"])
            table = embedding.from_matrix(matrix, dtype, rotation=rotation)
            table.padding_idx = settings.get("padding_idx")
            return table
        linear = PQ2Linear if is_ternary else PackedLinear
        layer = linear.from_matrix(matrix, rotation=rotation, dtype=dtype, **settings)
        layer.is_transposed = is_transposed_linear(dense)
        layer.bias = dense.bias  # itself, which others may share
        heads = self.manifest.tiled_heads.get(name)
        return layer if heads is None else tiled_linear(TileValueHeads(*heads), layer)


def _hide_weights(dense: Any) -> None:
    for name in ("gate_up_proj", "down_proj") if is_experts(dense) else ("weight",):
        if name in dense._parameters:
            vars(dense)[name] = dense._parameters.pop(name).detach().to("meta")


def _check_shape(matrix: PackedMatrix, weight: torch.Tensor, is_transposed: bool) -> None:
    shape = [*matrix.data.shape[:-1], matrix.out_features, matrix.in_features]
    expected = list((weight.mT if is_transposed else weight).shape)
    if shape != expected:
        raise ValueError(f"its shape is {shape}, but the config gives {expected}")


def _unmatched(keys: set[str], patterns: Collection[str] | None) -> list[str]:
    return sorted(key for key in keys if not any(re.search(p, key) for p in patterns or ()))
