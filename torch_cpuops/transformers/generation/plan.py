"""A causal LM's forward pass for generation, with its unchanged layers in native decoders.

A plan sees the model as it was when it was made. So each `generate` call makes its own, and makes
it again after a change between two steps.
"""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ..._core import changes
from ..._core.dispatch import uses_kernel
from ..._core.fusing import may_fuse
from ...graph import NotEquivalent
from ...models import Entry, Report
from ...packed import PackedEmbedding, PackedTensor
from . import arguments
from .angles import Angles
from .memory import hold_memory
from .segment import Inputs, Segment

# Of one native call: bounds a long prompt's activations, and how long Ctrl-C waits.
_MOST_ROWS = 1024
# With more rows than this, PyTorch's product beats the plan's on a large dense matrix.
_MOST_DENSE_ROWS = 16
_OUTPUTS = ("output_attentions", "output_hidden_states", "output_router_logits")
_LAYER_TYPES = {"full_attention", "linear_attention"}


_signatures: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()


class _Output(dict[str, Any]):
    """What `generate` needs of a `ModelOutput`, which takes longer to make than a small layer."""

    __getattr__ = dict.get


class Plan:
    """Raises `NotEquivalent` if the model as a whole must run its own code."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self._read_model()

    def _read_model(self) -> None:
        self._stamp, self._is_valid, model = changes.stamp(), False, self.model
        _require_plannable(model)
        text, config = model.model, model.config
        table, self.angles = text.embed_tokens, Angles(text.rotary_emb)
        self._embed = table.forward_cpu if may_fuse(table, PackedEmbedding) else table
        self._layer_count = config.num_hidden_layers
        self.halves: list[arguments.Half] = []
        self._stages: list[Segment | int] = []  # or the index of a layer that runs its own code
        entries = [
            self._add(f"model.layers.{index}", layer, index)
            for index, layer in enumerate(text.layers[: config.num_hidden_layers])
        ]
        entries.append(self._add("lm_head", model.lm_head, None))
        self.report = Report(tuple(entries))
        self.has_all_layers = all(entry.replaced for entry in entries[:-1])
        self._has_head = entries[-1].replaced
        self._segments = [stage for stage in self._stages if isinstance(stage, Segment)]
        ends = [] if self._has_head else [text.norm, model.lm_head]
        others = [text.layers[stage] for stage in self._stages if isinstance(stage, int)]
        self._memory = hold_memory(table, text.rotary_emb, *others, *ends)
        self._is_dense = any(map(_has_dense_matrix, self.halves))
        self._is_valid = True

    @property
    def is_repeatable(self) -> bool:
        is_whole = self._is_valid and self.has_all_layers and self.angles.are_fixed
        table = self.model.model.embed_tokens
        return is_whole and isinstance(table, torch.nn.Embedding) and may_fuse(table)

    @property
    def constants(self) -> list[Tensor]:
        text = self.model.model
        ends = [[*x.parameters(), *x.buffers()] for x in (text.embed_tokens, text.rotary_emb)]
        leaves = [x for x in tree_leaves([self.halves, ends]) if isinstance(x, Tensor)]
        return [x.packed_data if isinstance(x, PackedTensor) else x for x in leaves]

    @property
    def signature(self) -> object:
        settings = [x for x in tree_leaves(self.halves) if not isinstance(x, Tensor)]
        if _signatures.get(self.model) != settings:
            _signatures[self.model] = settings
        return _signatures[self.model]

    @property
    def embeddings(self) -> list[Tensor]:
        table = self.model.model.embed_tokens
        return [] if isinstance(table, PackedEmbedding) else list(table.parameters())

    def step(self, chunks: Sequence[tuple[list[int], Any]]) -> Tensor:
        outs = [self(input_ids=torch.tensor([x]), cache=c, logits_to_keep=1) for x, c in chunks]
        return torch.cat([out.logits[:, -1] for out in outs])

    def _add(self, name: str, module: Any, index: int | None) -> Entry:
        last = self._stages[-1] if self._stages else None
        segment = last if isinstance(last, Segment) else Segment(self.model.config.hidden_size)
        try:
            if index is None:
                segment.add(arguments.head(self.model))
            else:
                halves = arguments.layer(module)
                segment.add_layer(index, module, halves)
                self.halves += halves
        except NotEquivalent as reason:
            self._stages += [] if index is None else [index]
            return Entry(name, type(module).__name__, False, str(reason))
        if segment is not last:
            self._stages.append(segment)
        return Entry(name, type(module).__name__, True, "the native plan")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """As calling the model, which it does with arguments that the plan does not take."""
        if self._stamp != changes.stamp():
            with suppress(NotEquivalent):
                self._read_model()
        logits = self._logits(**kwargs) if self._is_valid and not args else None
        if logits is None:
            return self.model(*args, **kwargs)
        return _Output(logits=logits, cache=kwargs["cache"])

    def _logits(
        self,
        input_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        attention_mask: Any = None,
        position_ids: Tensor | None = None,
        cache: Any = None,
        logits_to_keep: Any = 0,
        use_cache: bool | None = None,
        return_dict: bool | None = None,
        **others: Any,
    ) -> Tensor | None:
        given = input_ids if inputs_embeds is None else inputs_embeds
        if (
            given is None
            or (input_ids is not None and (input_ids is not given or input_ids.dim() != 2))
            or not (given.numel() and given.is_cpu and type(logits_to_keep) is int)
            or (position_ids is not None and position_ids.dim() != 2)
            or return_dict is False
            or torch.is_grad_enabled()
            or any(value is not None and value is not False for value in others.values())
            or len(getattr(cache, "layers", ())) < self._layer_count
        ):
            return None
        batch, tokens = given.shape[:2]
        past = int(cache.get_seq_length())
        starts = None if attention_mask is None else _starts(attention_mask, batch, past + tokens)
        if (
            (attention_mask is not None and starts is None)
            or (self._is_dense and batch * tokens > _MOST_DENSE_ROWS)
            or not all(segment.can_advance(cache.layers, past) for segment in self._segments)
        ):
            return None

        x = self._embed(input_ids) if inputs_embeds is None else inputs_embeds
        cos, sin = self.angles(x, position_ids, past)
        inputs = Inputs(cos, sin, starts, past)
        kept = min(logits_to_keep or tokens, tokens)
        if self.has_all_layers and self._has_head:
            pieces = list(self._run_in_pieces(x, inputs, cache, kept))
            return pieces[0] if len(pieces) == 1 else torch.cat(pieces, dim=1)
        if position_ids is None:
            position_ids = torch.arange(past, past + tokens)[None]
        return self._run_mixed(x, inputs, cache, kept, attention_mask, position_ids)

    def _run_in_pieces(self, x: Tensor, inputs: Inputs, cache: Any, kept: int) -> Iterator[Tensor]:
        (segment,), (batch, tokens, _) = self._segments, x.shape
        length = max(_MOST_ROWS // batch, 1)
        if tokens <= length or any(getattr(each, "record_past", False) for each in cache.layers):
            yield segment.run(x, inputs, cache.layers, kept)
            return
        for first in range(0, tokens, length):
            piece, cos, sin = (t[:, first : first + length] for t in (x, inputs.cos, inputs.sin))
            own_kept = min(max(first + piece.size(1) - (tokens - kept), 0), piece.size(1))
            own_inputs = Inputs(cos, sin, inputs.starts, inputs.past + first)
            yield segment.run(piece, own_inputs, cache.layers, own_kept)

    def _run_mixed(
        self, x: Tensor, inputs: Inputs, cache: Any, kept: int, mask: Any, positions: Tensor
    ) -> Tensor:
        """A changed layer gets the arguments that the model would give it, and all the tokens."""
        from transformers.masking_utils import create_causal_mask, create_recurrent_attention_mask

        model, shared = self.model, {"position_ids": positions, "cache": cache}
        mask_options = {"config": model.config, "inputs_embeds": x, "attention_mask": mask}
        masks = {
            "full_attention": create_causal_mask(**mask_options, **shared),
            "linear_attention": create_recurrent_attention_mask(**mask_options, **shared),
        }
        for stage in self._stages:
            if isinstance(stage, Segment):
                is_last = self._has_head and stage is self._stages[-1]
                x = stage.run(x, inputs, cache.layers, kept if is_last else x.size(1))
            else:
                x = model.model.layers[stage](
                    x,
                    attention_mask=masks[_layer_types(model.config)[stage]],
                    position_embeddings=(inputs.cos, inputs.sin),
                    use_cache=True,
                    **shared,
                )
        return x if self._has_head else model.lm_head(model.model.norm(x)[:, x.size(1) - kept :])


def _layer_types(config: Any) -> list[str]:
    return getattr(config, "layer_types", None) or ["full_attention"] * config.num_hidden_layers


def _require_plannable(model: Any) -> None:
    arguments.require_stock(model, "ForCausalLM")
    arguments.require_stock(model.model, "Model", "TextModel")
    config = model.config
    if not uses_kernel(next(model.model.norm.parameters(), None)):
        raise NotEquivalent("the kernels are off, or its device or dtype has none")
    if torch.is_autocast_enabled("cpu") or torch._C._len_torch_dispatch_stack():
        raise NotEquivalent("autocast or a dispatch mode wants to see each op")
    if any(getattr(config, name, None) for name in _OUTPUTS):
        raise NotEquivalent("its configuration asks for the layers' outputs")
    if len(model.model.layers) < config.num_hidden_layers:
        raise NotEquivalent("it has fewer layers than its configuration's num_hidden_layers")
    for index, layer in enumerate(model.model.layers):
        if any(vars(part).get("layer_idx", index) != index for part in layer.modules()):
            raise NotEquivalent(f"layer {index} has another layer_idx, and so another's cache")
    has_window = getattr(config, "sliding_window", None) or set(_layer_types(config)) - _LAYER_TYPES
    if has_window or not getattr(config, "is_causal", True):
        raise NotEquivalent("it has sliding windows or attention that is not causal")


def _has_dense_matrix(half: arguments.Half) -> bool:
    """Routers and a delta net's gates aside, which are small."""
    method, (_, *parts) = half
    large = {"add_attention": parts[:4], "add_delta_net": parts[:2] + parts[4:5]}
    return any(
        linear[1] is None
        for linear in (parts[0][:3] if method == "add_mlp" else large.get(method, ()))
    )


def _starts(mask: Any, batch: int, positions: int) -> Tensor | None:
    """None unless the mask is left padding."""
    if not isinstance(mask, Tensor) or mask.shape != (batch, positions):
        return None
    is_real = mask != 0
    starts = positions - is_real.sum(1)
    return starts if torch.equal(is_real, torch.arange(positions) >= starts[:, None]) else None
