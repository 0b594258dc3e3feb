"""Keeps what a model has computed of conversations, so that a turn starts where they part."""

import copy
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves

from ..._core.fusing import may_fuse
from ...models import require_module
from ...packed import PackedEmbedding, PackedTensor
from .caches import check_cache_dtype, growing_cache
from .conversation import Conversation
from .generate import generate_with, plan_of
from .plan import Plan

# A template may write a prompt's last tokens differently once the answer follows them.
_UNSETTLED_TOKENS = 16
_MOST_CONVERSATIONS = 64
# With any of these, `generate` has several rows, rolls back, or wants the prompt's own outputs.
_UNSHARED = (
    *("cache", "past_key_values", "cache_implementation", "inputs_embeds", "position_ids"),
    *("assistant_model", "prompt_lookup_num_tokens", "assistant_early_exit", "custom_generate"),
    *("output_attentions", "output_hidden_states", "token_healing"),
)


class PrefixCache:
    """Generates as `model.generate` does, but computes only the part of a prompt that is new.

    Args:
        model: from `load_gguf` or `quantize`. While it has a layer that the plan cannot run, such
            as one with a hook, every prompt is computed whole.
        max_bytes: the most that is kept between calls. The least recently used goes first.
        dtype: of the attention caches; the model's by default.
    """

    def __init__(
        self, model: Any, max_bytes: int = 2 << 30, *, dtype: torch.dtype | None = None
    ) -> None:
        require_module(model)
        check_cache_dtype(dtype)
        if type(max_bytes) is not int or max_bytes < 0:
            raise ValueError(f"max_bytes must be an integer of at least 0, got {max_bytes!r}")
        self.model, self.max_bytes, self.dtype = model, max_bytes, dtype
        self.reused = 0  # tokens of the last prompt
        self._conversations: list[Conversation] = []  # the most recent last
        self._fingerprint: object = None
        self._lock = threading.Lock()

    @property
    def nbytes(self) -> int:
        return sum(conversation.nbytes for conversation in self._conversations)

    def clear(self) -> None:
        with self._lock:
            self._conversations = []

    def generate(
        self, inputs: Tensor | None = None, generation_config: Any = None, **kwargs: Any
    ) -> Any:
        """See `model.generate`. Batches, beams and assisted decoding run, but share nothing."""
        model, plan = self.model, plan_of(self.model)
        prompt: Any = kwargs.get("input_ids") if inputs is None else inputs
        configs = (generation_config, model.generation_config)
        if plan is None or not _is_one_plain_row(prompt, kwargs, configs):
            self.reused = 0
            return model.generate(inputs, generation_config, **kwargs)
        with self.resume(prompt[0].tolist(), plan) as turn:
            out = generate_with(model, plan, inputs, generation_config, cache=turn.cache, **kwargs)
            turn.tokens = (out if isinstance(out, Tensor) else out.sequences)[0].tolist()
            if not isinstance(out, Tensor):
                out.cache = copy.deepcopy(turn.cache)  # ours will be overwritten
            return out

    @contextmanager
    def resume(self, prompt: list[int], plan: Plan | None) -> Iterator[Conversation]:
        """A conversation whose cache holds a start of `prompt`, to go on with. It is then kept."""
        self.reused = 0
        if plan is None or not self.max_bytes or not _is_repeatable(plan):
            yield Conversation(self._new_cache(plan), prompt)
            return
        with torch.inference_mode(False), torch.no_grad():
            turn, shared = self._closest(prompt, plan)
        is_whole = False
        try:
            with torch.inference_mode(False), torch.no_grad():
                for stop in (shared, len(prompt) - _UNSETTLED_TOKENS):
                    turn.snapshot_at(stop, plan)
            with suppress(GeneratorExit):  # of a stream that is closed between two tokens
                yield turn
            is_whole = True
        finally:
            turn.settle(is_whole)
            self._keep(turn)

    def _new_cache(self, plan: Plan | None) -> Any:
        from transformers import DynamicCache

        if plan is None and self.dtype in (None, self.model.dtype):
            return DynamicCache(config=self.model.config)
        return growing_cache(self.model.config, self.dtype)

    def _closest(self, prompt: list[int], plan: Plan) -> tuple[Conversation, int]:
        """Also where the prompt parts from the earlier ones, if that is worth a snapshot."""
        fingerprint = _fingerprint(plan, self.dtype)
        with self._lock:
            if fingerprint != self._fingerprint:
                self._conversations, self._fingerprint = [], fingerprint
            turn = Conversation(self._new_cache(plan), prompt)
            # The last token is always computed, for its logits.
            found = [
                (each, each.shared_with(prompt[:-1])) for each in reversed(self._conversations)
            ]
            if not found:
                return turn, 0
            best, shared = max(found, key=lambda pair: pair[0].resumable(pair[1]))
            reused = best.resumable(shared)
            if not torch.equal(_row_sums(self.model, prompt[:reused]), best.row_sums[:reused]):
                self._conversations = []
                return turn, 0
            self.reused = reused
            if self.reused:
                # Going on in its memory saves a copy, and is worth the loss of a short end.
                is_continued = self.reused >= 7 / 8 * len(best.tokens)
                self._conversations.remove(best)
                self._conversations += [] if is_continued else [best]
                turn.start_from(best, self.reused, takes_rooms=is_continued)
        furthest = max(shared for _, shared in found)
        return turn, furthest if furthest >= self.reused + 4 * _UNSETTLED_TOKENS else 0

    def _keep(self, turn: Conversation) -> None:
        turn.shrink_to(self.max_bytes)
        turn.row_sums = _row_sums(self.model, turn.tokens)
        with self._lock:
            if turn.tokens and turn.nbytes <= self.max_bytes:
                self._conversations.append(turn)
            while self.nbytes > self.max_bytes or len(self._conversations) > _MOST_CONVERSATIONS:
                del self._conversations[0]


def _is_one_plain_row(prompt: Any, kwargs: dict[str, Any], configs: tuple[Any, ...]) -> bool:
    def setting(name: str) -> Any:
        values = (getattr(config, name, None) for config in configs)
        return kwargs.get(name, next((value for value in values if value is not None), None))

    def ids(name: str) -> set[int]:
        return (
            set()
            if setting(name) is None
            else set(torch.as_tensor(setting(name)).flatten().tolist())
        )

    if not isinstance(prompt, Tensor) or prompt.shape[:-1] != (1,):
        return False
    # Without a mask, `generate` takes pad tokens for padding unless they also end a text.
    mask, pads = kwargs.get("attention_mask"), ids("pad_token_id") - ids("eos_token_id")
    return (
        (pads.isdisjoint(prompt[0].tolist()) if mask is None else bool(mask.all()))
        and all(setting(name) is None or setting(name) is False for name in _UNSHARED)
        and all(setting(name) in (None, 1) for name in ("num_beams", "num_return_sequences"))
        and setting("use_cache") is not False
    )


def _is_repeatable(plan: Plan) -> bool:
    """Whether a token's states depend on nothing but the weights and the tokens up to it."""
    return plan.has_all_layers and plan.angles.are_fixed and may_fuse(plan.model.model.embed_tokens)


def _fingerprint(plan: Plan, dtype: torch.dtype | None) -> object:
    """Changes with the model. A write through `.data` leaves no version, but moves the logits."""
    text = plan.model.model
    ends = [[*part.parameters(), *part.buffers()] for part in (text.embed_tokens, text.rotary_emb)]
    marks = [_mark(leaf) for leaf in tree_leaves([plan.halves, ends])]
    cache = growing_cache(plan.model.config, torch.float32)  # these tokens may not fit float16
    logits = plan(input_ids=torch.tensor([[1, 0]]), cache=cache, logits_to_keep=1).logits
    return marks, dtype, logits.view(torch.uint8).numpy().tobytes()


@torch.no_grad()
def _row_sums(model: Any, tokens: list[int]) -> Tensor:
    """Of the bits of these tokens' embeddings. A write to one row moves no other token's logits."""
    if isinstance(table := model.model.embed_tokens, PackedEmbedding):
        return torch.empty(0)  # A write gives it a new matrix.
    return table(torch.tensor(tokens, dtype=torch.long)).view(torch.int16).sum(1)


def _mark(leaf: object) -> object:
    if isinstance(leaf, PackedTensor):
        return _mark(leaf.packed_data), _mark(leaf.signs), leaf.dtype
    if not isinstance(leaf, Tensor):
        return leaf
    storage = StorageWeakRef(leaf.untyped_storage())  # A new tensor may get a freed one's address.
    return storage, leaf.data_ptr(), leaf.is_inference() or leaf._version
