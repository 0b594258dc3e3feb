"""Puts a loaded model where transformers' server expects its engine.

The engine runs on a thread here, where transformers would start a process for it. That saves a
second copy of torch, and leaves nothing that could outlive the server.
"""

import itertools
import queue
import sys
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from transformers.cli.serving.model_manager import ModelManager
from transformers.cli.serving.utils import GenerateRunner

from ...runtime import Engine, Sampling
from .stop_strings import StopFilter


def manage(name: str, model: Any, engine: Engine, tokenizer: Any) -> ModelManager:
    """A manager that answers to `name` alone, and whose loader cannot load anything."""
    results: queue.Queue[tuple[Any, ...]] = queue.Queue()
    served: Any = _ServedModel(model, engine)
    runner = GenerateRunner(served, tokenizer, lambda *result: results.put(result))
    requests = SimpleNamespace(put=lambda request: getattr(runner, request[0])(*request[1:]))
    loader: Any = SimpleNamespace(
        load_config=lambda _: (model.config, model.generation_config),
        load_processor=lambda _: tokenizer,
    )
    return ModelManager(loader, force_model=name, engine_connection=(requests, results, 0))


class _ServedModel:
    """What `GenerateRunner` uses of a model. It gives `generate` one request at a time."""

    def __init__(self, model: Any, engine: Engine) -> None:
        self.device, self._engine = model.device, engine
        self._end_tokens = model.generation_config.eos_token_id or ()

    def generate(
        self,
        input_ids: Tensor,
        *,
        attention_mask: Tensor,
        tokenizer: Any,
        streamer: Any,
        sampling: Sampling,
        max_new_tokens: int,
        stop_strings: list[str],
        stopping_criteria: Sequence[Callable[..., Tensor]] = (),
    ) -> Tensor:
        """The runner has seeded torch. Its criteria and its streamer notice a client that left."""
        prompt, stops, count = input_ids[0].tolist(), StopFilter(tokenizer, stop_strings), 0
        answer: list[int] = []

        def release(tokens: list[int]) -> None:
            answer.extend(tokens)
            if streamer is not None:
                streamer.put(torch.tensor(tokens))

        if streamer is not None:
            streamer.put(input_ids)
        try:
            with closing(self._engine.stream(prompt, sampling)) as tokens:
                for token in itertools.islice(tokens, max_new_tokens):
                    count += 1
                    release(stops.add(token))
                    has_left = any(criterion(input_ids, None) for criterion in stopping_criteria)
                    if has_left or stops.has_stopped or token in self._end_tokens:
                        break
            release(stops.flush())
        finally:  # A stream whose client has left ends in an exception.
            reused = self._engine.prefixes.reused
            line = f"prompt: {len(prompt)} tokens, {reused} reused; answer: {count} tokens"
            with suppress(OSError):  # Nobody reads the log any more, which is no reason to fail.
                print(line, file=sys.stderr)
        return torch.tensor([prompt + answer])
