"""`nn.LSTM`, `nn.GRU` and their cells, with packed weights."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from .._core.checks import check_float, check_shape
from .._core.custom_op import forward_like
from .kinds import Kind, register
from .matrices_module import MatricesModule
from .recurrence import packed_recurrence
from .recurrence_composite import Results, run_steps
from .weight import PackedTensor

_OF_INPUTS = ("weight_ih", "weight_ih_l0", "weight_ih_l0_reverse")
_LEAST_INPUTS = 16  # Saved folders rely on it to say which matrices they hold.


class RecurrentModule(MatricesModule):
    """A GRU's state is `[hidden]` here, and an LSTM's `[hidden, cell]`."""

    input_size: int
    hidden_size: int
    proj_size = 0
    _has_cell: bool

    def _run(
        self,
        suffix: str,
        x: Tensor,
        states: Sequence[Tensor],
        batch_sizes: list[int] | None = None,
        reverse: bool = False,
    ) -> Results:
        """One layer and direction, whose parameters' names end in `suffix`."""
        x = self._product(f"weight_ih{suffix}", x, self._tensor(f"bias_ih{suffix}"))
        hh, hr, bias = f"weight_hh{suffix}", f"weight_hr{suffix}", self._tensor(f"bias_hh{suffix}")
        hidden, cell = states[0], states[1] if self._has_cell else None
        matrix = self._plain_matrix(hh)
        narrowing = self._plain_matrix(hr) if self.proj_size else (None, "")
        if matrix is not None and narrowing is not None:
            layer = matrix.data, matrix.format, bias, narrowing[0], narrowing[1]
            return packed_recurrence(
                x, hidden, cell, *layer, batch_sizes, reverse, self.activations
            )

        def product(name: str, bias: Tensor | None, wide: Tensor) -> Tensor:
            return self._product(name, wide.to(getattr(self, name).dtype), bias)

        narrow = partial(product, hr, None) if self.proj_size else None
        return run_steps(x, hidden, cell, partial(product, hh, bias), narrow, batch_sizes, reverse)

    def _check_input(self, x: Tensor, *ranks: int) -> None:
        check_float("input", x)
        if x.dim() not in ranks or x.size(-1) != self.input_size:
            raise ValueError(
                f"input must have {' or '.join(map(str, ranks))} axes, and input_size = "
                f"{self.input_size} features in the last, got {list(x.shape)}"
            )

    def _first_states(self, hx: Any, x: Tensor, axes: tuple[int, ...]) -> Sequence[Tensor]:
        """`hx` or zeros, with these axes before the features."""
        sizes = (self.proj_size or self.hidden_size, self.hidden_size)[: 1 + self._has_cell]
        if hx is None:
            return [x.new_zeros(*axes, size) for size in sizes]
        if self._has_cell and not (isinstance(hx, tuple | list) and len(hx) == 2):
            raise TypeError(f"hx must be a pair of tensors, got {type(hx).__name__}")
        states = hx if self._has_cell else (hx,)
        for state, size in zip(states, sizes, strict=True):
            check_float("hx", state)
            check_shape("hx", state, (*axes, size), "[..., features]")
        return states

    def reset_parameters(self) -> None:
        """Does nothing: the matrices are trained ones, and the biases belong with them."""


class RecurrentLayers(RecurrentModule, nn.RNNBase):
    def forward_cpu(self, input: Tensor | PackedSequence, hx: Any = None) -> tuple[Any, Any]:
        count, out = self.num_layers * (1 + self.bidirectional), input
        if isinstance(input, PackedSequence):
            self._check_input(input.data, 2)
            sizes = input.batch_sizes.tolist()
            states = self._first_states(hx, input.data, (count, sizes[0]))
            data, states = self._layers(input.data, _reordered(states, input.sorted_indices), sizes)
            out = PackedSequence(data, *input[1:])
            states = _reordered(states, input.unsorted_indices)
        else:
            self._check_input(input, 2, 3)
            if input.dim() == 2:
                states = [state[:, None] for state in self._first_states(hx, input, (count,))]
                out, states = self._layers(input[:, None], states)
                out, states = out[:, 0], [state[:, 0] for state in states]
            else:
                x = input.transpose(0, 1) if self.batch_first else input
                out, states = self._layers(x, self._first_states(hx, x, (count, x.size(1))))
                out = out.transpose(0, 1) if self.batch_first else out
        return out, tuple(states) if self._has_cell else states[0]

    def _layers(
        self, x: Tensor, states: Sequence[Tensor], batch_sizes: list[int] | None = None
    ) -> tuple[Tensor, Sequence[Tensor]]:
        results: list[Results] = []
        for layer in range(self.num_layers):
            if layer and self.training:
                x = F.dropout(x, self.dropout)
            for direction in ("", "_reverse")[: 1 + self.bidirectional]:
                own = [state[len(results)] for state in states]
                results.append(
                    self._run(f"_l{layer}{direction}", x, own, batch_sizes, bool(direction))
                )
            x = (
                torch.cat([results[-2][0], results[-1][0]], -1)
                if self.bidirectional
                else results[-1][0]
            )
        if not self._has_cell:  # under autocast, torch's GRU keeps the dtype of its state
            x = x.to(states[0].dtype)
        return x, [torch.stack([each[1 + i] for each in results]) for i in range(len(states))]

    # torch keeps a second list of the weights, which every change to them would leave stale.
    @property
    def _flat_weights(self) -> list[Any]:  # type: ignore[override]
        return [getattr(self, name, None) for name in self._flat_weights_names]

    def flatten_parameters(self) -> None:
        """Does nothing: it is for cuDNN."""

    def __getstate__(self) -> dict[str, Any]:
        return nn.Module.__getstate__(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        nn.Module.__setstate__(self, state)


def _reordered(states: Sequence[Tensor], order: Tensor | None) -> Sequence[Tensor]:
    return states if order is None else [state.index_select(1, order) for state in states]


class RecurrentCell(RecurrentModule):
    def forward_cpu(self, input: Tensor, hx: Any = None) -> Any:
        self._check_input(input, 1, 2)
        states = self._first_states(hx, input, input.shape[:-1])
        if input.dim() == 2:
            _, hidden, cell = self._run("", input[None], states)
        else:
            _, hidden, cell = self._run("", input[None, None], [state[None] for state in states])
            hidden, cell = hidden[0], cell[0]
        return (hidden, cell) if self._has_cell else hidden


class PackedLSTM(RecurrentLayers, nn.LSTM):
    forward = forward_like(nn.LSTM)
    _has_cell = True


class PackedGRU(RecurrentLayers, nn.GRU):
    forward = forward_like(nn.GRU)
    _has_cell = False


class PackedLSTMCell(RecurrentCell, nn.LSTMCell):
    forward = forward_like(nn.LSTMCell)
    _has_cell = True


class PackedGRUCell(RecurrentCell, nn.GRUCell):
    forward = forward_like(nn.GRUCell)
    _has_cell = False


def _worth_packing(layer: Any, names: Sequence[str]) -> list[str]:
    """A few inputs, as a time series has, keep their dense matrix without holding up the rest."""
    return [n for n in names if layer.input_size >= _LEAST_INPUTS or n not in _OF_INPUTS]


class LayersKind(Kind):
    def weight_names(self, layer: Any) -> Sequence[str]:
        return _worth_packing(layer, [n for n in layer._flat_weights_names if "weight" in n])

    def build(self, layer: Any, weights: dict[str, PackedTensor], **settings: Any) -> nn.Module:
        packed = super().build(layer, weights, **settings)
        for name in ("_flat_weights", "_flat_weight_refs"):  # which hold the dense ones
            vars(packed).pop(name, None)
        return packed

    def restore(self, layer: Any) -> nn.Module | None:
        dense: Any = super().restore(layer)
        dense._init_flat_weights()
        return dense


class CellKind(Kind):
    def weight_names(self, layer: Any) -> Sequence[str]:
        return _worth_packing(layer, ("weight_ih", "weight_hh"))


@register
class LSTMKind(LayersKind):
    dense, packed = nn.LSTM, PackedLSTM


@register
class GRUKind(LayersKind):
    dense, packed = nn.GRU, PackedGRU


@register
class LSTMCellKind(CellKind):
    dense, packed = nn.LSTMCell, PackedLSTMCell


@register
class GRUCellKind(CellKind):
    dense, packed = nn.GRUCell, PackedGRUCell
