"""Chooses among a vocabulary's scores without sorting them, or drawing a number for each."""

from typing import Any

import torch
from torch import Tensor

_BLOCK = 128


def argmax(scores: Tensor, dim: int = -1) -> Tensor:
    if scores.is_cpu and scores.dtype is torch.float32 and scores.dim() > 1:
        return torch.from_numpy(scores.detach().numpy().argmax(dim))  # ten times torch's speed
    return scores.argmax(dim)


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


def multinomial(chances: Tensor, num_samples: int) -> Tensor:
    """As torch's on `[B, vocabulary]`, which draws a number even for a token that has no chance."""
    tokens = torch.from_numpy((chances.numpy() != 0).any(0).nonzero()[0])
    return tokens[torch.multinomial(chances.index_select(1, tokens), num_samples)]


def with_top_k_first(processors: Any) -> Any:
    """transformers' list, with top-k and the filters that follow it run on the best tokens only."""
    import transformers as t

    kinds = [type(processor) for processor in processors]
    if t.TopKLogitsWarper not in kinds:
        return processors
    first = kinds.index(t.TopKLogitsWarper)
    last = first + 1
    while last < len(kinds) and kinds[last] in (t.TopPLogitsWarper, t.MinPLogitsWarper):
        last += 1
    if all(processor.filter_value == -torch.inf for processor in processors[first:last]):
        processors[first:last] = [_OnBestTokens(processors[first:last])]
    return processors


def has_top_k_first(processors: Any) -> bool:
    return any(isinstance(processor, _OnBestTokens) for processor in processors)


class _OnBestTokens:
    def __init__(self, filters: list[Any]) -> None:
        self._filters, self._count = filters, filters[0].top_k

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        best, tokens = top_k(scores, self._count + 1)
        while best.size(1) < scores.size(1) and self._may_tie_on(best):
            best, tokens = top_k(scores, 4 * best.size(1))
        for each in self._filters:
            best = each(input_ids, best)
        return torch.full_like(scores, -torch.inf).scatter_(1, tokens, best)

    def _may_tie_on(self, best: Tensor) -> bool:
        """transformers keeps every token that ties with the k-th."""
        least = best[:, -1]
        return bool(((least == best[:, self._count - 1]) & (least > -torch.inf)).any())


class QuickerTorch:
    """Stands for the module `torch` in transformers' sampling loop."""

    def __init__(self, draws_among_few: bool) -> None:
        self.argmax = argmax
        self.multinomial = multinomial if draws_among_few else torch.multinomial

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)
