"""Puts a loaded model where transformers' server expects its engine.

The engine runs on a thread here, where transformers would start a process for it. That saves a
second copy of torch, and leaves nothing that could outlive the server.
"""

import queue
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from transformers.cli.serving.model_manager import ModelManager
from transformers.cli.serving.utils import GenerateRunner

from ...transformers import PrefixCache
from .stop_strings import StopFilter


def manage(name: str, model: Any, prefixes: PrefixCache, tokenizer: Any) -> ModelManager:
    """A manager that answers to `name` alone, and whose loader cannot load anything."""
    results: queue.Queue[tuple[Any, ...]] = queue.Queue()
    served: Any = _ServedModel(model, prefixes)
    runner = GenerateRunner(served, tokenizer, lambda *result: results.put(result))
    requests = SimpleNamespace(put=lambda request: getattr(runner, request[0])(*request[1:]))
    loader: Any = SimpleNamespace(
        load_config=lambda _: (model.config, model.generation_config),
        load_processor=lambda _: tokenizer,
    )
    return ModelManager(loader, force_model=name, engine_connection=(requests, results, 0))


class _ServedModel:
    """What `GenerateRunner` uses of a model. It gives `generate` one request at a time."""

    def __init__(self, model: Any, prefixes: PrefixCache) -> None:
        self.device, self._prefixes = model.device, prefixes

    def generate(
        self,
        input_ids: Tensor,
        *,
        tokenizer: Any,
        streamer: Any,
        stop_strings: list[str],
        presence_penalty: float,
        frequency_penalty: float,
        stopping_criteria: Sequence[Callable[..., Tensor]] = (),
        **options: Any,
    ) -> Tensor:
        length = input_ids.shape[1]
        relay = _Relay(input_ids, StopFilter(tokenizer, stop_strings), streamer)
        if presence_penalty or frequency_penalty:
            penalize = partial(_penalize, presence_penalty, frequency_penalty, length)
            options["logits_processor"] = [penalize]
        try:
            criteria = [*stopping_criteria, relay]
            self._prefixes.generate(input_ids=input_ids, stopping_criteria=criteria, **options)
            relay.finish()
        finally:  # A stream whose client has left ends in an exception.
            line = f"prompt: {length} tokens, {self._prefixes.reused} reused; answer: {relay.count}"
            with suppress(OSError):  # Nobody reads the log any more, which is no reason to fail.
                print(f"{line} tokens", file=sys.stderr)
        return torch.cat([input_ids, input_ids.new_tensor([relay.answer])], dim=1)


class _Relay:
    """Collects the answer, less its stop string, and passes it to the client's streamer.

    It is a stopping criterion, since a streamer hears of a token too late to make it the last.
    """

    def __init__(self, prompt: Tensor, stops: StopFilter, streamer: Any) -> None:
        self._stops, self._streamer = stops, streamer
        self.answer: list[int] = []
        self.count = 0
        if streamer is not None:
            streamer.put(prompt)

    def __call__(self, tokens: Tensor, *_: object, **__: object) -> Tensor:
        self.count += 1
        self._release(self._stops.add(int(tokens[0, -1])))
        return torch.tensor([self._stops.has_stopped])

    def finish(self) -> None:
        self._release(self._stops.flush())

    def _release(self, tokens: list[int]) -> None:
        self.answer += tokens
        if self._streamer is not None:
            self._streamer.put(torch.tensor(tokens))


def _penalize(
    presence: float, frequency: float, prompt_length: int, tokens: Tensor, scores: Tensor
) -> Tensor:
    """OpenAI's two penalties on the answer's own tokens, which transformers lacks."""
    counts = torch.bincount(tokens[0, prompt_length:], minlength=scores.shape[1])
    return scores - presence * (counts > 0) - frequency * counts
