"""What the workers do. A timed task gives seconds, for the model that was loaded last."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

import torch_cpuops as cpuops
from torch_cpuops.transformers import describe_plan

from ...measuring.answers import Tick, answer, answer_batch, generate, tokens
from ...measuring.memory import peak_growth
from .shapes import dense_model

_model: Any = None
_prefixes: Any = None


def load(path: Path) -> None:
    global _model, _prefixes
    _model = _prefixes = None  # frees the last one first
    _model = cpuops.load_gguf(path, packed=True)
    _prefixes = cpuops.PrefixCache(_model)
    answer(_model, tokens(8), 3, lambda: None)


def prefill(length: int, seed: int) -> float:
    return _times(partial(answer, _model, tokens(length, seed), 1))[0]


def one_pass(length: int, seed: int) -> float:
    """Without the preparations of `generate`. Short passes choose their experts by chance."""
    prompts = [torch.tensor([tokens(length, 100 * seed + i)]) for i in range(max(4 // length, 1))]
    passes = [_times(partial(generate, _model, prompt, 1)) for prompt in prompts]
    return sum(end - start for start, end in passes) / len(passes)


def decode(length: int, seed: int) -> float:
    return _step(partial(answer, _model, tokens(length, seed), 25))


def decode_batch(batch: int, _seed: int) -> float:
    return _step(partial(answer_batch, _model, batch, 9))


def next_turn(length: int, seed: int) -> float:
    """It drops the prompt's last four tokens, and has `length` others."""
    first = tokens(2000)
    answer(_prefixes, first, 8, lambda: None)
    return _times(partial(answer, _prefixes, first[:-4] + tokens(length, seed + 1), 1))[0]


def _times(run: Callable[[Tick], object]) -> list[float]:
    start, times = time.perf_counter(), []
    run(lambda: times.append(time.perf_counter() - start))
    return times


def _step(run: Callable[[Tick], object]) -> float:
    times = _times(run)
    return (times[-1] - times[0]) / (len(times) - 1)


def plan_times(path: Path) -> tuple[float, float, int, int]:
    """The first `describe_plan` and the best later one, the layers, and the modules left out."""
    model, seconds = cpuops.load_gguf(path, packed=True), []
    for _ in range(10):
        start = time.perf_counter()
        report = describe_plan(model)
        seconds.append(time.perf_counter() - start)
    return seconds[0], min(seconds[1:]), model.config.num_hidden_layers, len(report.left)


def peak_bytes(is_packed: bool, rows: int, length: int, beams: int) -> int:
    """By how much resident memory grows during one `generate`."""
    transformers.logging.set_verbosity_error()
    model = dense_model("SmolLM2-135M")
    if is_packed:
        cpuops.quantize(model, "Q8_0")
    answer(model, tokens(2), 2, lambda: None)
    inputs = torch.tensor([tokens(length, seed) for seed in range(rows)])
    options = {"attention_mask": torch.ones_like(inputs), "num_beams": beams, "do_sample": False}
    return peak_growth(partial(model.generate, inputs, max_new_tokens=16, **options))[1]
