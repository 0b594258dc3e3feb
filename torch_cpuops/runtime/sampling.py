"""Chooses among a vocabulary's scores without sorting them, or drawing a number for each."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from .._core.library import ops

_BLOCK = 128
_argmax = ops._argmax.default


@dataclass(frozen=True)
class Sampling:
    """The defaults are greedy. Biases and penalties come first, then transformers' filters."""

    RANGES: ClassVar[dict[str, tuple[float, float]]] = {
        "temperature": (0, 100),
        "top_k": (0, 1 << 31),
        "top_p": (0, 1),
        "min_p": (0, 1),
        "repetition_penalty": (0.01, 100),
        "presence_penalty": (-100, 100),
    }

    repetition_penalty: float = 1.0
    temperature: float = 0.0
    top_k: int = 0  # 0 keeps every token
    top_p: float = 1.0
    min_p: float = 0.0
    # These two count only the answer's own tokens: once, and as often as each was said.
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    biases: Mapping[int, float] = field(default_factory=dict)  # added to the tokens' logits
    min_tokens: int = 1  # that top-p and min-p keep; beam search needs more

    def choose(
        self,
        logits: Tensor,
        history: list[int],
        generator: torch.Generator | None,
        answer_length: int = 0,
        allowed: bytes | None = None,
    ) -> int:
        """`allowed` has a bit for each token, the lowest first."""
        scores = self._adjusted(logits.float(), history, answer_length)
        scores = scores if allowed is None else _masked(scores, allowed)
        values = scores.numpy()
        best = int(values.argmax())  # which is any NaN
        if values[best] == -math.inf:
            raise ValueError("the constraint and the biases leave no token to choose")
        if not math.isfinite(values[best]):
            raise ValueError(f"the logits hold {values[best]}, so no token can be chosen")
        return int(self.draw(scores[None], generator)) if self.temperature else best

    def _adjusted(self, scores: Tensor, history: list[int], answer_length: int) -> Tensor:
        if self.biases:
            scores = scores.index_add(0, *self._biases)
        if (penalty := self.repetition_penalty) != 1:
            own = scores[seen := torch.tensor(history)]
            scores = scores.scatter(0, seen, torch.where(own < 0, own * penalty, own / penalty))
        if (self.presence_penalty or self.frequency_penalty) and answer_length:
            said, counts = torch.tensor(history[-answer_length:]).unique(return_counts=True)
            penalties = self.presence_penalty + self.frequency_penalty * counts.float()
            scores = scores.index_add(0, said, -penalties)
        return scores

    @cached_property
    def _biases(self) -> tuple[Tensor, Tensor]:
        values = torch.tensor([*self.biases.values()], dtype=torch.float32)
        return torch.tensor([*self.biases]), values

    def draw(self, scores: Tensor, generator: torch.Generator | None = None) -> Tensor:
        """A token for each row of `[B, vocabulary]`."""
        tokens, weights = self._candidates(scores)
        return tokens.gather(1, torch.multinomial(weights, 1, generator=generator))[:, 0]

    def filtered(self, scores: Tensor) -> Tensor:
        """The scores whose softmax `draw` follows."""
        tokens, weights = self._candidates(scores)
        best = (scores.gather(1, tokens) / self.temperature).masked_fill(weights == 0, -torch.inf)
        return torch.full_like(scores, -torch.inf).scatter_(1, tokens, best)

    def _candidates(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """Tokens, and weights in proportion to their chances."""
        if is_sorted := self.top_k or self.top_p < 1 or self.min_tokens > 1:
            scores, tokens = _best_with_ties(scores, self.top_k or scores.size(1))
        else:
            tokens = torch.arange(scores.size(1)).expand_as(scores)
        weights = ((scores - scores.amax(1, keepdim=True)).double() / self.temperature).exp()
        if self.top_p < 1:
            sums, kept = weights.cumsum(1), self.min_tokens
            weights[:, kept:] *= sums[:, kept - 1 : -1] < self.top_p * sums[:, -1:]
        if self.min_p:
            rest = weights[:, self.min_tokens if is_sorted else 0 :]
            rest *= rest >= self.min_p
        return tokens, weights


def _masked(scores: Tensor, allowed: bytes) -> Tensor:
    import numpy as np

    packed = np.frombuffer(allowed or b"\0", np.uint8)  # numpy pads only what is not empty
    bits = np.unpackbits(packed, count=len(scores), bitorder="little")
    return torch.from_numpy(np.where(bits.view(bool), scores.numpy(), np.float32(-np.inf)))


class Logprob(NamedTuple):
    """By the model's own distribution, before any bias, penalty, filter or constraint."""

    value: float
    top: list[tuple[int, float]]  # the likeliest tokens, in order


def logprobs(logits: Tensor, tokens: list[int], top: int | None) -> list[Logprob]:
    """Of a token for each row."""
    scores = logits.float().log_softmax(1)
    values = scores.gather(1, torch.tensor(tokens)[:, None])[:, 0].tolist()
    if any(map(math.isnan, values)):
        raise ValueError("the logits hold nan or inf, so they give no probabilities")
    if not top:
        return [Logprob(value, []) for value in values]
    # Of equal tokens the lowest comes first, as it is the greedy choice.
    places = _best_with_ties(logits, top)[1].sort(1).values
    order = logits.gather(1, places).argsort(dim=1, descending=True, stable=True)
    places = places.gather(1, order[:, :top])
    rows = zip(values, places.tolist(), scores.gather(1, places).tolist(), strict=True)
    return [Logprob(value, [*zip(*row, strict=True)]) for value, *row in rows]


def argmax(scores: Tensor) -> Tensor:
    """As `scores.argmax(1)`, on all the threads even for one row."""
    # The op reads memory, which a traced tensor or a sharded head's pending result lacks.
    has_memory = type(scores) is Tensor and scores.is_cpu and not torch.compiler.is_compiling()
    return _argmax(scores) if has_memory and scores.dtype is torch.float32 else scores.argmax(1)


def top_k(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """As `scores.topk` on `[B, vocabulary]`. Only the `count` best blocks can hold the best."""
    size = scores.size(1)
    if size < 4 * count * _BLOCK:
        return scores.topk(min(count, size))
    whole = size // _BLOCK * _BLOCK
    blocks = scores[:, :whole].unflatten(1, (-1, _BLOCK)).amax(2).topk(count).indices
    inside = (blocks[:, :, None] * _BLOCK + torch.arange(_BLOCK, device=scores.device)).flatten(1)
    rest = torch.arange(whole, size, device=scores.device).expand(len(scores), -1)
    tokens = torch.cat([inside, rest], dim=1)
    best, places = scores.gather(1, tokens).topk(count)
    return best, tokens.gather(1, places)


def _best_with_ties(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """As transformers, keeps every token that ties with the last. Any others score `-inf`."""
    best, tokens = top_k(scores, count + 1)
    least = best[:, :count][:, -1:]
    while best.size(1) < scores.size(1) and ((best[:, -1:] == least) & least.isfinite()).any():
        best, tokens = top_k(scores, 4 * best.size(1))
    return best.masked_fill(best < least, -torch.inf), tokens
