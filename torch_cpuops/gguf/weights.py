"""Puts a file's tensors into an empty transformers model: packed if ternary, else dense."""

from typing import Any

import torch
from torch import Tensor, nn

from ..packed import Rotation, hadamard
from ..pq2 import PQ2Embedding, PQ2Linear, dequantize
from . import qwen35
from .blocks import BLOCK
from .hadamard import Hadamard


class WeightInstaller:
    def __init__(self, model: Any, rotated: Hadamard, dtype: torch.dtype, activations: str) -> None:
        self._model = model
        self._config = model.config
        self._hadamard = rotated
        self._dtype = dtype
        self._activations = activations
        self._rotations = {
            width: Rotation(rotated.block_size, signs) for width, signs in rotated.signs.items()
        }

    def install(self, parameter_name: str, tensor_name: str, data: Tensor) -> None:
        """`data` is PQ2_0 blocks or float32, as `read_tensor` gives it."""
        path, _, attribute = parameter_name.rpartition(".")
        module = self._model.get_submodule(path)
        shape = getattr(module, attribute).shape
        if data.dtype == torch.uint8 and not isinstance(module, nn.Linear | nn.Embedding):
            data = dequantize(data.view(-1, data.shape[-1])).view(*data.shape[:-1], -1)
        if self._config.model_type != "qwen3":
            data = qwen35.restore_rows(tensor_name, data, self._config)
        rotation = self._rotations[shape[-1]] if tensor_name in self._hadamard.names else None
        tile_input = False
        if tensor_name.endswith(".ssm_out.weight"):
            data, tile_input = self._restore_columns(data, rotated=rotation is not None)

        if data.dtype == torch.uint8:
            module = self._packed_layer(module, data, rotation)
        else:
            setattr(module, attribute, self._dense_parameter(data.view(shape), rotation))
        if tile_input:
            heads = self._config.linear_num_key_heads, self._config.linear_num_value_heads
            module = nn.Sequential(qwen35.TileValueHeads(*heads), module)
        self._model.set_submodule(path, module)
        if path == "model.embed_tokens" and self._config.tie_word_embeddings:
            self._tie_head(module, rotation)

    def _restore_columns(self, data: Tensor, rotated: bool) -> tuple[Tensor, bool]:
        """`ssm_out` in transformers' order of heads; or as it is, and whether its input moves."""
        config = self._config
        if config.linear_num_key_heads in (1, config.linear_num_value_heads):
            return data, False  # The two orders are one.
        if rotated:
            return data, not self._hadamard.value_heads_grouped
        if data.dtype == torch.uint8 and config.linear_value_head_dim % BLOCK:
            return data, True  # Heads share blocks, and so scales.
        return qwen35.group_value_heads(data, 1, config), False

    def _packed_layer(
        self, dense: nn.Module, blocks: Tensor, rotation: Rotation | None
    ) -> nn.Module:
        if isinstance(dense, nn.Embedding):
            return PQ2Embedding.from_blocks(blocks, dtype=self._dtype, rotation=rotation)
        return PQ2Linear.from_blocks(blocks, activations=self._activations, rotation=rotation)

    def _dense_parameter(self, values: Tensor, rotation: Rotation | None) -> nn.Parameter:
        if rotation is not None:
            values = hadamard(values, rotation.block_size) * rotation.signs
        return nn.Parameter(values.to(self._dtype))

    def _tie_head(self, embedding: nn.Module, rotation: Rotation | None) -> None:
        model = self._model
        if not isinstance(embedding, PQ2Embedding):
            model.lm_head.weight = embedding.weight
            return
        model.lm_head = PQ2Linear.from_packed(
            embedding.packed, activations=self._activations, rotation=rotation
        )
        # transformers would look for `weight` parameters to tie, and these layers have none.
        model._tied_weights_keys = {}
        model.all_tied_weights_keys = {}
