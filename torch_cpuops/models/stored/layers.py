"""Builds the packed layers that a checkpoint holds, each from the dense one in its place."""

from typing import Any

import torch
from torch import nn

from ...packed import Contents, Kind, PackedTensor, check_activations, kind_of_dense, kinds_for
from ..value_heads import TileValueHeads, tiled_linear
from .checkpoint import Checkpoint, listed
from .manifest import Manifest, matrix_name


class StoredLayers:
    def __init__(self, checkpoint: Checkpoint, manifest: Manifest) -> None:
        self._checkpoint, self._manifest = checkpoint, manifest
        self._kinds: dict[nn.Module, Kind] = {}

    def kind(self, name: str, dense: nn.Module) -> Kind:
        """As it was first found: a layer whose weights are hidden may not be recognised."""
        if dense not in self._kinds:
            if (kind := kind_of_dense(dense, kinds_for(self._checkpoint.format(name)))) is None:
                raise ValueError(
                    f"the checkpoint has a packed {name}, but the model's is a "
                    f"{type(dense).__name__}, which cannot be packed"
                )
            self._kinds[dense] = kind
        return self._kinds[dense]

    def build(self, name: str, dense: Any, dtype: torch.dtype, keeps_dtype: bool) -> nn.Module:
        """With `keeps_dtype`, `dtype` is only for a layer that was saved without one."""
        kind, settings = self.kind(name, dense), dict(self._manifest.layers[name])
        if (saved_dtype := settings.pop("dtype", None)) and keeps_dtype:
            dtype = getattr(torch, saved_dtype)
        if unknown := settings.keys() - kind.packed.settings:
            raise ValueError(f"a {type(dense).__name__} has no setting {listed(unknown)}")
        check_activations(settings.get("activations", "int8"))
        if "activations" in kind.packed.settings:
            settings.setdefault("activations", "int8")
        weights = {
            weight: self._weight(matrix_name(name, kind.key_prefix(weight)), like, dtype)
            for weight, like in kind.matrices(dense).items()
        }
        layer: Any = kind.build(dense, weights, **settings)
        if layer.dense_subclass and name not in self._manifest.subclasses:
            layer.__class__ = kind.packed  # Somebody had put a plain packed layer in its place.
        heads = self._manifest.tiled_heads.get(name)
        return layer if heads is None else tiled_linear(TileValueHeads(*heads), layer)

    def _weight(self, name: str, like: Any, dtype: torch.dtype) -> PackedTensor:
        matrix = self._checkpoint.matrix(self._manifest.ties.get(name, name))
        contents = Contents(*matrix).rotated(self._checkpoint.rotation(name))
        if contents.shape != like.shape:
            raise ValueError(
                f"its shape is {list(contents.shape)}, but the config gives {list(like.shape)}"
            )
        return PackedTensor.parameter(contents, dtype)
