"""A model's steps as programs: one from tokens to logits, or one for each layer that can have one.

It sees the model as it was when it was made, and reads it again after a change between two steps.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._core import changes
from .._core.dispatch import uses_kernel
from .._core.fusing import are_hooks_global
from ..graph import Bound, NotEquivalent, Reading, Seams, at, failure_means, with_forwards
from ..models import Entry, Report
from .advancing import Rectangle, advance, advance_in_pieces, can_advance
from .memory import hold_memory
from .protocols import Chunk
from .tables import Tables


class NativePlan:
    """A `Plan`. Raises `NotEquivalent` if the model as a whole must run its own code."""

    def __init__(self, model: Any, seams: Callable[[], Seams]) -> None:
        self.model, self._seams = model, seams
        self._read_model()

    def _read_model(self) -> None:
        self._stamp, model = changes.stamp(), self.model
        self._whole: Bound | None = None
        self._layers: dict[str, Bound] = {}
        _require_kernels(model)
        with failure_means("it could not be read"):
            reading = self._reading = Reading(model, self._seams())
            self.signature, self.constants = reading.signature, reading.weights
            self._dtype = reading.dtype
            if not isinstance(reading.whole, Bound):
                self._use_layers()
                return
            self._tables = Tables(model, reading, reading.whole.match.inputs)
            self._memory = hold_memory(*self._tables.modules)
            self._whole, self.embeddings = reading.whole, reading.whole.embeddings

    def _use_layers(self) -> None:
        self._layers = {k: v for k, v in self._reading.layers.items() if isinstance(v, Bound)}
        self._memory = hold_memory(self.model)

    def keep_up(self) -> None:
        if self._stamp != changes.stamp():
            with suppress(NotEquivalent):
                self._read_model()

    @property
    def has_programs(self) -> bool:
        return bool(self._whole or self._layers)

    @property
    def repeatable_length(self) -> int:
        # A cache gives its first layer's length as its own.
        is_counted = self._whole and any(cache.layer == 0 for cache in self._whole.program.caches)
        return self._tables.fixed_length if is_counted else 0

    @property
    def position_tables(self) -> list[Tensor]:
        weights = (x for module in self._tables.modules for x in module.parameters())
        return [x for x in weights if type(x) is torch.nn.Parameter]

    @property
    def report(self) -> Report:
        """The layers, and under the empty name what lies around them, unless a layer decides it."""
        reading = self._reading
        found = dict.fromkeys(reading.layer_names, reading.whole) if self._whole else reading.layers
        if all(isinstance(each, Bound) for each in found.values()):
            found = {**found, "": reading.whole}

        def entry(name: str, each: Bound | str) -> Entry:
            kind = type(self.model.get_submodule(name)).__name__
            if isinstance(each, str):
                return Entry(name, kind, False, each)
            return Entry(name, kind, True, "the native plan")

        return Report(tuple(map(entry, found, found.values())))

    def logits(self, tokens: Tensor, positions: Tensor | None, call: Rectangle) -> Tensor | None:
        """From one program, if there is one. Without `positions` they follow the cache."""
        if self._whole is None or not can_advance(self._whole.program, call):
            return None
        tokens = self._renumbered(tokens.long())
        program, dtypes = self._whole.program, (self._dtype, self._whole.match.dtype)
        if call.tokens == 1:
            now = [call.past] if positions is None else positions[:, 0].tolist()
            inputs = self._tables.of_step(tuple(now * (call.batch // len(now))))
            return advance(program, tokens[:, 0], inputs, [call], dtypes)[:, None]
        if positions is None:
            positions = torch.arange(call.past, call.past + call.tokens)[None]
        inputs = [table.expand(call.batch, -1, -1) for table in self._tables(positions)]
        return advance_in_pieces(program, tokens, inputs, call, dtypes)

    def ragged_logits(self, chunks: Sequence[Chunk]) -> Tensor | None:
        """As `Plan.step`, if one call of one program can take all the chunks."""
        calls = [
            Rectangle(cache.layers, 1, len(own), int(cache.get_seq_length()), None, kept)
            for own, cache, kept in chunks
        ]
        whole = self._whole
        is_fixed = all(call.past + call.tokens <= self.repeatable_length for call in calls)
        if not (whole and is_fixed and all(can_advance(whole.program, c) for c in calls)):
            return None
        tokens = self._renumbered(torch.tensor([token for each in chunks for token in each.tokens]))
        inputs = self._tables.rows([p for c in calls for p in range(c.past, c.past + c.tokens)])
        return advance(whole.program, tokens, inputs, calls, (self._dtype, whole.match.dtype))

    def _renumbered(self, tokens: Tensor) -> Tensor:
        numbers = self._whole.match.renumbering if self._whole else None
        if numbers is None:
            return tokens
        return numbers.index_select(0, tokens.flatten()).view_as(tokens)

    def with_native_layers(self, call: Rectangle) -> Any:
        """The model for this call, with a program in place of each layer that has one."""
        if self._whole and not self._layers:
            self._use_layers()
        usable = [k for k, v in self._layers.items() if can_advance(v.program, call)]
        forwards = {name: partial(self._run_layer, name, call) for name in usable}
        return with_forwards(self.model, forwards) if forwards else self.model

    def _run_layer(self, name: str, call: Rectangle, /, *args: Any, **kwargs: Any) -> Any:
        (program, match, _), inputs = self._layers[name], []
        for path in match.inputs:
            x = at((args, kwargs), path)
            if x.size(1) != call.tokens:  # The model has dropped or added some.
                return self.model.get_submodule(name)(*args, **kwargs)
            if type(x) is not Tensor:  # such as a sharded layer's pending result, without memory
                x = torch.empty(x.shape, dtype=x.dtype).copy_(x)
            inputs.append(x.expand(call.batch, *x.shape[1:]).reshape(call.batch, call.tokens, -1))
        whole = call._replace(kept=call.tokens)
        out = advance_in_pieces(program, None, inputs, whole, (self._dtype, match.dtype))
        out = out.unflatten(2, match.trailing)
        return (out, None) if match.result_path else out


def _require_kernels(model: Any) -> None:
    if not uses_kernel(next((p for p in model.parameters() if p.is_floating_point()), None)):
        raise NotEquivalent("the kernels are off, or its device or dtype has none")
    if torch.is_autocast_enabled("cpu") or torch._C._len_torch_dispatch_stack():
        raise NotEquivalent("autocast or a dispatch mode wants to see each op")
    if torch.get_default_device().type != "cpu":
        raise NotEquivalent("the default device is not the CPU")
    if are_hooks_global():
        raise NotEquivalent("a global hook wants to see each module")
