"""A run of layers in one native decoder, and their part of a cache."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...graph import NotEquivalent
from .arguments import Half


class Inputs(NamedTuple):
    """What all the layers take of one step, beside the hidden states."""

    cos: Tensor
    sin: Tensor
    starts: Tensor | None  # each row's first position after its padding
    past: int


class Segment:
    def __init__(self, width: int) -> None:
        self._decoder = torch.classes.cpuops._Decoder(width)
        self._run = self._decoder.run
        # By layer: an attention's key heads and their sizes; a delta net's two states' shapes.
        self._attentions: dict[int, tuple[int, tuple[int, int]]] = {}
        self._delta_nets: dict[int, tuple[tuple[int, ...], tuple[int, ...]]] = {}
        self.indices: list[int] = []

    def add(self, half: Half) -> None:
        method, arguments = half
        try:
            getattr(self._decoder, method)(*arguments)
        except (TypeError, ValueError, RuntimeError) as error:
            raise NotEquivalent(str(error).partition("\n")[0]) from None

    def add_layer(self, index: int, layer: Any, halves: tuple[Half, Half]) -> None:
        for half in halves:
            self.add(half)
        self.indices.append(index)
        if halves[0][0] == "add_attention":
            size = layer.self_attn.head_dim
            self._attentions[index] = halves[0][1][2][2] // size, (size, size)
        else:
            net = layer.linear_attn
            state = net.num_v_heads, net.head_k_dim, net.head_v_dim
            self._delta_nets[index] = net.conv1d.weight.shape[::2], state

    def can_advance(self, layers: list[Any], past: int) -> bool:
        from transformers.cache_utils import LinearAttentionLayer

        from .growing_layer import GrowingLayer

        return all(
            type(layers[i]) is GrowingLayer and layers[i].length == past for i in self._attentions
        ) and all(type(layers[i]) is LinearAttentionLayer for i in self._delta_nets)

    def run(self, x: Tensor, inputs: Inputs, layers: list[Any], kept: int) -> Tensor:
        """The result for the last `kept` tokens. `layers` are the cache's."""
        if type(x) is not Tensor:  # such as a sharded layer's pending result, which has no memory
            x = torch.empty(x.shape, dtype=x.dtype, device="cpu").copy_(x)
        tokens = x.size(1)
        caches: list[Tensor] = []
        records: list[Tensor] = []
        nets = [layers[index] for index in self._delta_nets]
        is_recording = any(layer.record_past for layer in nets)
        for index in self.indices:
            layer = layers[index]
            if index in self._attentions:
                caches += layer.reserve(x, *self._attentions[index], tokens)
                continue
            conv_shape, state_shape = self._delta_nets[index]
            conv_state, state = _states(layer, x, conv_shape, state_shape)
            if is_recording:
                conv_state = F.pad(conv_state, (conv_shape[1] - conv_state.size(2), 0))  # a copy
                count = min(max(getattr(layer, "recurrent_states_to_keep", 0), 1), tokens)
                records.append(conv_state.new_empty(len(x), tokens, conv_shape[0]))
                records.append(state.new_empty(count, *state.shape))
            caches += conv_state, state

        counts = [layer.cumulative_length_linear for layer in nets]
        try:
            out = self._run(x, *inputs, caches, counts, records, kept)
        except RuntimeError:  # Wrong arguments raise other errors, before anything is written.
            for layer in layers:
                if hasattr(layer, "is_void"):
                    layer.is_void = True
            raise

        for index in self._attentions:
            layers[index].length += tokens
        for layer, conv_inputs, states in zip(nets, records[::2], records[1::2], strict=False):
            layer.conv_states[0] = torch.cat([layer.conv_states[0], conv_inputs.mT], dim=2)
            layer.recurrent_states_history[0] += states.unbind()
        return out


def _states(
    layer: Any, like: Tensor, conv_shape: tuple[int, ...], state_shape: tuple[int, ...]
) -> tuple[Tensor, Tensor]:
    if not layer.has_previous_state[0]:
        state = like.new_empty(len(like), *state_shape, dtype=torch.float32)
        layer.lazy_initialization(like.new_empty(len(like), *conv_shape), state)
        layer.has_previous_state[0] = True
    if layer.recurrent_states[0].dtype is not torch.float32:
        layer.recurrent_states[0] = layer.recurrent_states[0].float()
    return layer.conv_states[0], layer.recurrent_states[0]
