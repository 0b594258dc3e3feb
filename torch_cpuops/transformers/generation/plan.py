"""A causal LM's forward pass for generation: one native program, or one for each layer that can.

A plan sees the model as it was when it was made. So each `generate` call makes its own, and makes
it again after a change between two steps.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._core import changes
from ..._core.dispatch import uses_kernel
from ..._core.fusing import are_hooks_global
from ...graph import Bound, KeyValues, NotEquivalent, Reading, at, with_forwards
from ...models import Entry, Report
from ...runtime import Rectangle, Rooms, Tables, advance, advance_in_pieces, hold_memory

_OUTPUTS = ("output_attentions", "output_hidden_states", "output_router_logits")


class _Output(dict[str, Any]):
    """What `generate` needs of a `ModelOutput`, which takes longer to make than a small layer."""

    __getattr__ = dict.get


class Plan:
    """Raises `NotEquivalent` if the model as a whole must run its own code."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self._read_model()

    def _read_model(self) -> None:
        from .seams import Seams

        self._stamp, model = changes.stamp(), self.model
        self._whole: Bound | None = None
        self._layers: dict[str, Bound] = {}
        _require_plannable(model)
        reading = self._reading = Reading(model, Seams(model.dtype))
        self._dtype, self.signature, self.constants = (
            reading.dtype,
            reading.signature,
            reading.weights,
        )
        if isinstance(reading.whole, Bound):
            self._whole, self.embeddings = reading.whole, reading.whole.embeddings
            self._tables = Tables(model, reading.regions, reading.whole.match.inputs)
            self._memory = hold_memory(*self._tables.modules)
        else:
            self._use_layers()

    def _use_layers(self) -> None:
        self._layers = {k: v for k, v in self._reading.layers.items() if isinstance(v, Bound)}
        self._memory = hold_memory(self.model)

    @property
    def has_programs(self) -> bool:
        return bool(self._whole or self._layers)

    @property
    def is_repeatable(self) -> bool:
        """Whether a token's states depend on nothing but the weights and the tokens up to it."""
        return self._whole is not None and self._tables.are_fixed

    @property
    def report(self) -> Report:
        reading, entries = self._reading, []
        found = dict.fromkeys(reading.layer_names, reading.whole) if self._whole else reading.layers
        for name, each in {**found, "": reading.whole}.items():
            is_native, kind = isinstance(each, Bound), type(self.model.get_submodule(name))
            entries.append(
                Entry(name, kind.__name__, is_native, "the native plan" if is_native else each)
            )
        is_explained = any(not entry.replaced for entry in entries[:-1])
        return Report(tuple(entries[:-1] if is_explained else entries))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """As calling the model, which it does with arguments that the plan does not take."""
        self._keep_up()
        rectangle = None if args else _rectangle(**kwargs)
        if rectangle is None:
            return self.model(*args, **kwargs)
        tokens, positions = kwargs.get("input_ids"), _positions(kwargs.get("position_ids"))
        if self._whole and tokens is not None and positions is not False:
            if not _can_advance(self._whole, rectangle):
                return self.model(**kwargs)
            return _Output(logits=self._logits(tokens, positions, rectangle), cache=kwargs["cache"])
        if self._whole and not self._layers:
            self._use_layers()
        usable = [(k, v) for k, v in self._layers.items() if _can_advance(v, rectangle)]
        forwards = {name: partial(self._run_layer, bound, rectangle) for name, bound in usable}
        return (with_forwards(self.model, forwards) if forwards else self.model)(**kwargs)

    def step(self, chunks: Sequence[tuple[list[int], Any]]) -> Tensor:
        """The logits after each chunk of tokens, each of which goes on in its own cache."""
        self._keep_up()
        whole, tables = self._whole, self._whole and self._tables
        parts = [
            Rectangle(c.layers, 1, len(x), int(c.get_seq_length()), None, 1) for x, c in chunks
        ]
        if not (
            whole and tables and tables.are_fixed and all(_can_advance(whole, p) for p in parts)
        ):
            given = {"use_cache": True, "logits_to_keep": 1}
            outs = [self(input_ids=torch.tensor([x]), cache=c, **given) for x, c in chunks]
            return torch.cat([out.logits[:, -1] for out in outs])
        tokens = torch.tensor([token for own, _ in chunks for token in own], device="cpu")
        positions = tuple(at for p in parts for at in range(p.past, p.past + p.tokens))
        if len(positions) == len(parts):
            inputs = tables.of_step(positions)
        else:
            inputs = [table[0] for table in tables(torch.tensor([positions], device="cpu"))]
        return advance(whole.program, tokens, inputs, parts, (self._dtype, whole.match.dtype))

    def _keep_up(self) -> None:
        if self._stamp != changes.stamp():
            with suppress(NotEquivalent):
                self._read_model()

    def _logits(self, tokens: Tensor, positions: Any, rectangle: Rectangle) -> Tensor:
        (program, match, _), (_, batch, length, past, _, _) = self._whole, rectangle  # type: ignore[misc]
        tokens, dtypes = tokens.long(), (self._dtype, match.dtype)
        if length == 1:
            now = [past] if positions is None else positions[:, 0].tolist()
            inputs = self._tables.of_step(tuple(now * (batch // len(now))))
            return advance(program, tokens[:, 0], inputs, [rectangle], dtypes)[:, None]
        if positions is None:
            positions = torch.arange(past, past + length, device="cpu")[None]
        inputs = [table.expand(batch, -1, -1) for table in self._tables(positions)]
        return advance_in_pieces(program, tokens, inputs, rectangle, dtypes)

    def _run_layer(self, bound: Bound, call: Rectangle, /, *args: Any, **kwargs: Any) -> Any:
        match, inputs = bound.match, []
        for path in match.inputs:
            x = at((args, kwargs), path)
            if type(x) is not Tensor:  # such as a sharded layer's pending result, without memory
                x = torch.empty(x.shape, dtype=x.dtype, device="cpu").copy_(x)
            inputs.append(x.expand(call.batch, *x.shape[1:]).flatten(2))
        # A model may drop the tokens whose logits are not wanted, once no cache needs them.
        whole = call._replace(tokens=inputs[0].size(1), kept=inputs[0].size(1))
        whole = whole._replace(past=call.past + call.tokens - whole.tokens)
        out = advance_in_pieces(bound.program, None, inputs, whole, (self._dtype, match.dtype))
        out = out.unflatten(2, match.trailing)
        return (out, None) if match.result_path else out


def _require_plannable(model: Any) -> None:
    if not uses_kernel(next((p for p in model.parameters() if p.is_floating_point()), None)):
        raise NotEquivalent("the kernels are off, or its device or dtype has none")
    if torch.is_autocast_enabled("cpu") or torch._C._len_torch_dispatch_stack():
        raise NotEquivalent("autocast or a dispatch mode wants to see each op")
    if are_hooks_global():
        raise NotEquivalent("a global hook wants to see each module")
    if any(getattr(model.config, name, None) for name in _OUTPUTS):
        raise NotEquivalent("its configuration asks for the layers' outputs")


def _rectangle(
    input_ids: Tensor | None = None,
    inputs_embeds: Tensor | None = None,
    attention_mask: Any = None,
    position_ids: Tensor | None = None,
    cache: Any = None,
    logits_to_keep: Any = 0,
    use_cache: bool | None = None,
    return_dict: bool | None = None,
    **others: Any,
) -> Rectangle | None:
    """None for a call that is not like the recorded ones."""
    given = input_ids if inputs_embeds is None else inputs_embeds
    if (
        given is None
        or (input_ids is not None and (input_ids is not given or input_ids.dim() != 2))
        or not (given.numel() and given.is_cpu and type(logits_to_keep) is int)
        or return_dict is False
        or torch.is_grad_enabled()
        or not hasattr(cache, "layers")
        or not all(_is_unset(name, value) for name, value in others.items())
    ):
        return None
    batch, tokens = given.shape[:2]
    past = int(cache.get_seq_length())
    starts = None if attention_mask is None else _starts(attention_mask, batch, past + tokens)
    if attention_mask is not None and starts is None:
        return None
    return Rectangle(
        cache.layers, batch, tokens, past, starts, min(logits_to_keep or tokens, tokens)
    )


def _is_unset(name: str, value: Any) -> bool:
    if name == "mm_token_type_ids" and isinstance(value, Tensor):  # A processor gives it for text.
        return not value.any()
    return value is None or (value is False and name in _OUTPUTS) or value == {}


def _positions(given: Tensor | None) -> Any:
    """`[B, T]`. Models for images have several sets, which are equal on text; if not, False."""
    if given is None or given.dim() == 2:
        return given
    return given[0] if given.dim() == 3 and bool((given == given[0]).all()) else False


def _starts(mask: Any, batch: int, positions: int) -> Tensor | None:
    """None unless the mask is left padding."""
    if not isinstance(mask, Tensor) or mask.shape != (batch, positions):
        return None
    is_real = mask != 0
    starts = positions - is_real.sum(1)
    return starts if torch.equal(is_real, torch.arange(positions) >= starts[:, None]) else None


def _can_advance(bound: Bound, call: Rectangle) -> bool:
    from transformers.cache_utils import LinearAttentionLayer

    layers, past = call.layers, call.past
    for cache in bound.program.caches:
        layer = layers[cache.layer] if cache.layer < len(layers) else None
        if type(cache) is not KeyValues:
            if type(layer) is not LinearAttentionLayer:
                return False
        elif not (isinstance(layer, Rooms) and layer.length == past and _keeps(layer, cache)):
            return False
    return True


def _keeps(layer: Rooms, wanted: KeyValues) -> bool:
    return layer.window is None or (wanted.window is not None and layer.window >= wanted.window)
