"""Puts a file's tensors into an empty transformers model, as packed layers or as parameters."""

from typing import Any

import torch
from torch import Tensor, nn

from .._core.text import quoted
from ..models import TileValueHeads, grouped_order, tiled_linear
from ..packed import (
    TERNARY,
    EmbeddingKind,
    PackedEmbedding,
    PackedLinear,
    PackedMatrix,
    Rotation,
    describe,
    hadamard,
    pack,
    put_layer,
)
from ..pq2 import PQ2Embedding, PQ2Linear
from .architectures import EMBEDDING, Architecture
from .hadamard import Hadamard
from .layout import StoredTensor
from .names import gguf_name, stored_views
from .packing import is_matrix
from .reader import Read, Weights
from .stacks import fill_dense_experts, read_packed_experts


class WeightInstaller:
    def __init__(
        self,
        model: Any,
        architecture: Architecture,
        rotated: Hadamard,
        dtype: torch.dtype,
        activations: str,
    ) -> None:
        self._model = model
        self._architecture = architecture
        self._hadamard = rotated
        self._dtype = dtype
        self._activations = activations
        self._rotations = {
            width: Rotation(rotated.block_size, signs) for width, signs in rotated.signs.items()
        }

    def float_dtype(self, parameter_name: str, tensor_name: str) -> torch.dtype:
        """Float32 where arithmetic may follow. Other floats are read as they will be held."""
        is_final = (
            is_matrix(self._model, parameter_name) and tensor_name not in self._hadamard.names
        )
        return self._dtype if is_final else torch.float32

    def install(self, parameter_name: str, tensor_name: str, weights: Weights) -> None:
        path, _, attribute = parameter_name.rpartition(".")
        module, config = self._model.get_submodule(path), self._model.config
        shape = getattr(module, attribute).shape
        _, role = gguf_name(parameter_name, self._architecture)
        if change := self._architecture.value_changes.get(role):
            try:
                weights = Weights(change.read(weights.data), None)
            except ValueError as error:
                raise ValueError(f"tensor {quoted(tensor_name)} {error}") from None
        if order := self._architecture.row_orders.get(role):
            weights = weights.reordered(0, order(config))
        rotation = self._rotations[shape[-1]] if tensor_name in self._hadamard.names else None
        tiling = None
        if heads := self._architecture.tiled_inputs.get(role):
            weights, tiling = self._restore_columns(weights, shape[-1], heads(config), rotation)

        if weights.format:
            module = self._packed_layer(module, pack(weights.data, weights.format), rotation)
        elif not isinstance(getattr(module, attribute), nn.Parameter):
            setattr(module, attribute, weights.data.to(self._dtype))
        else:
            setattr(module, attribute, self._dense_parameter(weights.data.view(shape), rotation))
        put_layer(self._model, path, tiled_linear(tiling, module) if tiling else module)
        self._tie_head(role, module)

    def install_outer(self, parameter_name: str, tensor_name: str, matrix: PackedMatrix) -> None:
        """An embedding or a head, which is packed as it stands."""
        path = parameter_name.removesuffix(".weight")
        is_rotated = tensor_name in self._hadamard.names
        rotation = self._rotations[matrix.in_features] if is_rotated else None
        layer = self._packed_layer(self._model.get_submodule(path), matrix, rotation)
        put_layer(self._model, path, layer)
        self._tie_head(tensor_name, layer)

    def is_outer(self, parameter_name: str) -> bool:
        return parameter_name in self._architecture.outer_names

    def install_experts(
        self, path: str, read: Read, tensors: dict[str, StoredTensor], is_packed: bool
    ) -> None:
        """`tensors` are those of the module at `path`, by parameter name."""
        if is_packed:
            own = {name.removeprefix(f"{path}."): tensor for name, tensor in tensors.items()}
            options = {"activations": self._activations, **self._architecture.expert_curve}
            put_layer(self._model, path, read_packed_experts(read, own, self._dtype, **options))
            return
        module = self._model.get_submodule(path)
        for name, empty in list(module.named_parameters()):
            values = torch.empty(empty.shape, dtype=self._dtype)
            module.register_parameter(name, nn.Parameter(values))
            for view_name, view in stored_views(f"{path}.{name}", values, self._architecture):
                fill_dense_experts(read, tensors[view_name], view)

    def zero_absent_biases(self) -> None:
        for module in self._model.modules():
            if isinstance(bias := getattr(module, "bias", None), Tensor) and bias.is_meta:
                module.bias = nn.Parameter(torch.zeros(bias.shape, dtype=self._dtype))

    def _restore_columns(
        self, weights: Weights, columns: int, heads: tuple[int, int], rotation: Rotation | None
    ) -> tuple[Weights, TileValueHeads | None]:
        """The matrix in transformers' order of heads; or as it is, and what reorders its input."""
        key_heads, value_heads = heads
        if key_heads in (1, value_heads):
            return weights, None  # The two orders are one.
        if rotation is not None:
            return weights, None if self._hadamard.value_heads_grouped else TileValueHeads(*heads)
        if weights.format and columns // value_heads % describe(weights.format).block_weights:
            return weights, TileValueHeads(*heads)  # Heads share blocks, and so scales.
        return weights.reordered(1, grouped_order(*heads)), None

    def _packed_layer(
        self, dense: nn.Module, matrix: PackedMatrix, rotation: Rotation | None
    ) -> nn.Module:
        linear, embedding = _layer_classes(matrix.format)
        if isinstance(dense, nn.Embedding):
            table = embedding.from_matrix(matrix, self._dtype, rotation=rotation)
            if type(dense) is nn.Embedding:
                return table
            return EmbeddingKind().build(dense, {"weight": table.weight})  # keeps its own forward
        layer = linear.from_matrix(
            matrix, activations=self._activations, rotation=rotation, dtype=self._dtype
        )
        layer.bias = dense._parameters["bias"]  # whether or not it has been read yet
        return layer

    def _dense_parameter(self, values: Tensor, rotation: Rotation | None) -> nn.Parameter:
        if rotation is not None:
            values = hadamard(values, rotation.block_size) * rotation.signs
        return nn.Parameter(values.to(self._dtype))

    def _tie_head(self, role: str, embedding: nn.Module) -> None:
        model = self._model
        if role != EMBEDDING or not model.config.tie_word_embeddings:
            return
        if isinstance(embedding, PackedEmbedding):
            linear, _ = _layer_classes(embedding.format)
            model.lm_head = linear.from_matrix(embedding.matrix, activations=self._activations)
        model.lm_head.weight = embedding.weight


def _layer_classes(format: str) -> tuple[type[PackedLinear], type[PackedEmbedding]]:
    return (PQ2Linear, PQ2Embedding) if format == TERNARY else (PackedLinear, PackedEmbedding)
