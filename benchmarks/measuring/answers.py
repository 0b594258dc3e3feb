"""Greedy answers through `model.generate`, and the bytes that a token of one reads."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

Tick = Callable[[], None]  # Each contender answers greedily, and calls this at each token.


def tokens(count: int, seed: int = 0) -> list[int]:
    return np.random.default_rng(seed).integers(100, 32_000, size=count).tolist()


def generate(model: Any, inputs: torch.Tensor, count: int, tick: Tick, **options: Any) -> Any:
    """Ticks once more: when `generate` has made its preparations, and begins on the prompt."""
    clock = SimpleNamespace(put=lambda _: tick(), end=lambda: None)
    options |= {"eos_token_id": None, "do_sample": False, "streamer": clock}
    return model.generate(inputs, max_new_tokens=count, **options)


def answer(model: Any, prompt: list[int], count: int, tick: Tick, **options: Any) -> None:
    generate(model, torch.tensor([prompt]), count, _but_the_first(tick), **options)


def answer_batch(model: Any, batch: int, count: int, tick: Tick) -> None:
    """Rows of unequal lengths, padded on the left."""
    inputs = torch.tensor([tokens(16, seed) for seed in range(batch)])
    mask = torch.arange(16) >= torch.arange(batch)[:, None] % 8
    generate(model, inputs, count, _but_the_first(tick), attention_mask=mask.long())


def _but_the_first(tick: Tick) -> Tick:
    first = iter([lambda: None])
    return lambda: next(first, tick)()


def weight_bytes(model: Any, batch: int = 1) -> float:
    """What one step reads: all but the idle experts and an embedding that is not the head."""
    sizes = {}
    for name, weight in [*model.named_parameters(remove_duplicate=False), *model.named_buffers()]:
        if "embed_tokens" not in name:
            tensor = getattr(weight, "packed_data", weight)
            is_stack = ".experts." in name
            idle = 1 - model.config.num_experts_per_tok / len(tensor) if is_stack else 0
            sizes[tensor.data_ptr()] = (1 - idle**batch) * tensor.nbytes
    return sum(sizes.values())
