"""Generates one answer a token at a time, for the command line.

`model.generate` gives the same greedy tokens, but to sample it sorts the whole vocabulary at
each step, which for 248,320 tokens is a large share of a small model's time.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

# Bounds the activations of a long prompt.
_PREFILL_CHUNK = 1024

# From tokens, the first's position and the cache to the next token's logits, `[1, 1, vocabulary]`.
Step = Callable[[list[int], int, Any], Tensor]


@dataclass(frozen=True)
class Sampling:
    """The defaults are greedy. The filters apply in transformers' order, which is this one."""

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
    presence_penalty: float = 0.0  # on the answer's own tokens; it applies before the temperature

    def choose(
        self,
        logits: Tensor,
        history: list[int],
        generator: torch.Generator | None,
        answer_length: int = 0,
    ) -> int:
        if self.repetition_penalty != 1:
            logits = self._penalize(logits, torch.tensor(history))
        if self.presence_penalty and answer_length:
            said = torch.tensor(history[-answer_length:])
            logits = logits.scatter(0, said, logits[said] - self.presence_penalty)
        if self.temperature == 0:
            return _argmax(logits)
        tokens, weights = self._candidates(logits)
        return int(tokens[torch.multinomial(weights, 1, generator=generator)])

    def _penalize(self, logits: Tensor, seen: Tensor) -> Tensor:
        scores, penalty = logits[seen], self.repetition_penalty
        return logits.scatter(0, seen, torch.where(scores < 0, scores * penalty, scores / penalty))

    def _candidates(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        scores, tokens = logits.topk(min(self.top_k or len(logits), len(logits)))
        chances = ((scores - scores[0]).double() / self.temperature).softmax(0)
        keep = (chances.cumsum(0) - chances < self.top_p) & (chances >= self.min_p * chances[0])
        keep[0] = True
        return tokens, chances * keep


def _argmax(logits: Tensor) -> int:
    if logits.is_cpu and logits.dtype is torch.float32:
        return int(logits.detach().numpy().argmax())  # ten times as fast as torch's
    return int(logits.argmax())


@torch.inference_mode()
def stream_tokens(
    model: Any,
    prompt: list[int],
    sampling: Sampling,
    generator: torch.Generator | None = None,
    *,
    step: Step | None = None,
) -> Iterator[int]:
    """Never ends. The first token costs the prefill, and each later one a decode step.

    `step`, from `prepare_step`, runs in the model's place.
    """
    from transformers import DynamicCache

    from .growing_cache import growing_cache

    def own_step(tokens: list[int], _position: int, cache: Any) -> Tensor:
        return model(torch.tensor([tokens]), cache=cache, use_cache=True, logits_to_keep=1).logits

    cache = growing_cache(model.config) if step else DynamicCache(config=model.config)
    history, step = list(prompt), step or own_step
    for start in range(0, len(prompt), _PREFILL_CHUNK):
        logits = step(prompt[start : start + _PREFILL_CHUNK], start, cache)
    while True:
        token = sampling.choose(
            logits[0, -1].float(), history, generator, len(history) - len(prompt)
        )
        yield token
        logits = step([token], len(history), cache)
        history.append(token)
