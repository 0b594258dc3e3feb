"""Generates one answer a token at a time, for the command line."""

from collections.abc import Generator
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from .choosing import argmax, top_k
from .generate import plan_of
from .prefix_cache import PrefixCache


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
            return int(argmax(logits[None]))
        tokens, weights = self._candidates(logits)
        return int(tokens[torch.multinomial(weights, 1, generator=generator)])

    def _penalize(self, logits: Tensor, seen: Tensor) -> Tensor:
        scores, penalty = logits[seen], self.repetition_penalty
        return logits.scatter(0, seen, torch.where(scores < 0, scores * penalty, scores / penalty))

    def _candidates(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        (scores,), (tokens,) = top_k(logits[None], self.top_k or len(logits))
        chances = ((scores - scores[0]).double() / self.temperature).softmax(0)
        keep = (chances.cumsum(0) - chances < self.top_p) & (chances >= self.min_p * chances[0])
        keep[0] = True
        return tokens, chances * keep


def stream_tokens(
    model: Any,
    prompt: list[int],
    sampling: Sampling,
    generator: torch.Generator | None = None,
    *,
    prefixes: PrefixCache | None = None,
) -> Generator[int, None, None]:
    """Never ends. The first token costs the prefill, and each later one a decode step.

    `prefixes` gets the turn when the iterator is closed.
    """
    plan = plan_of(model)
    forward = plan or model
    suppressed = torch.tensor(model.generation_config.suppress_tokens or [], dtype=torch.long)
    with (prefixes or PrefixCache(model, 0)).resume(prompt, plan) as turn:
        history, done = turn.tokens, int(turn.cache.get_seq_length())
        while True:
            inputs = torch.tensor([history[done:]])
            with torch.no_grad():
                out = forward(input_ids=inputs, cache=turn.cache, use_cache=True, logits_to_keep=1)
            logits = out.logits[0, -1].float()
            if len(suppressed):
                logits = logits.index_fill(0, suppressed, -torch.inf)
            done = len(history)
            history.append(sampling.choose(logits, history, generator, done - len(prompt)))
            yield history[-1]
