"""Predicts decoding on more cores than this machine has.

    python -m benchmarks cores [--folder FOLDER]

A step is planned for that many threads, and one core runs and times each thread's share in turn.
A job is split evenly, and counts as its longest share and an assumed wait. A step's products
together take no less than the memory needs for the weights, and its attention and delta nets
likewise for the caches. The first row of a model checks the method: it predicts this machine
from its own bandwidth, and measures it too.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

import torch_cpuops as cpuops
from torch_cpuops.commands.timing import race
from torch_cpuops.transformers import growing_cache

from ..gguf.files import random_file_named
from ..measuring import limits
from ..measuring.answers import generate, tokens, weight_bytes
from ..measuring.report import print_header, print_row

STEPS = 10
WAIT_SECONDS = 2e-6
# Four fifths of what 2 channels of DDR5-5600, 8 of DDR4-3200 and 12 of DDR5-4800 can carry.
BANDWIDTHS = {16: 72e9, 64: 164e9, 96: 369e9}
# The model, its type, the batch and the tokens before the answer.
CASES = [
    ("SmolLM2-135M", "Q8_0", 1, 16),
    ("SmolLM2-135M", "Q8_0", 1, 3000),
    ("2B", "Q4_K_M", 1, 16),
    ("2B", "PQ2_0", 1, 16),
    ("MoE", "Q4_K_S", 1, 16),
    ("MoE", "Q4_K_S", 8, 16),
]


class Step(NamedTuple):
    """Seconds, and then counts."""

    wall: float
    native: float
    products: float
    mixers: float
    waits: float
    narrow_jobs: float  # with fewer items than threads
    median_items: float


def time_steps(model: Any, prompts: torch.Tensor, cache: Any, counts: list[int]) -> dict[int, Step]:
    """The fastest step for each count of threads. A count of 0 is a real run."""
    ops, threads = torch.ops.cpuops, torch.get_num_threads()
    turns = [count for count in counts for _ in range(STEPS)]
    starts, ends, logs = [], [], []

    def times() -> list[float]:
        return [ops._clock_seconds(), *ops._program_totals()[3:]]

    def tick() -> None:
        ends.append(times())
        logs.append(np.reshape(ops._log_jobs(True), (-1, 3)))
        count = [0, *turns, 0][len(ends) - 1]  # The first step is the prompt's.
        ops._rehearse(count)
        if torch.get_num_threads() != (wanted := 1 if count else threads):
            torch.set_num_threads(wanted)
        starts.append(times())

    generate(model, prompts, 1 + len(turns), tick, cache=cache)
    ops._log_jobs(False)
    steps: dict[int, list[Step]] = {count: [] for count in counts}
    for count, seconds, log in zip(
        turns, np.subtract(ends[2:], starts[1:-1]), logs[2:], strict=True
    ):
        items = log[log[:, 1] > 1, 0]
        jobs = len(items), np.sum(items < count), np.median(items) if count else 0
        steps[count].append(Step(*seconds[:3], sum(seconds[3:]), *jobs))
    return {count: min(each) for count, each in steps.items()}


def cache_bytes(cache: Any) -> int:
    tensors = (
        [each.keys, each.values] if hasattr(each, "keys") else [each.recurrent_states[0]] * 2
        for each in cache.layers
    )
    return sum(x.nbytes for pair in tensors for x in pair)  # A state is written too.


def predict(model: Any, label: str, batch: int, length: int, machines: dict[int, float]) -> None:
    prompts = torch.tensor([tokens(length, seed) for seed in range(batch)])
    steps = time_steps(model, prompts, cache := growing_cache(model.config), [0, *machines])
    for cores, bandwidth in machines.items():
        step = steps[cores]
        least = weight_bytes(model, batch) / bandwidth
        parts = (
            max(step.products, least),
            max(step.mixers, cache_bytes(cache) / bandwidth),
            step.waits * WAIT_SECONDS,
            step.native - step.products - step.mixers,
            step.wall - step.native,
        )
        rate = f"{batch / sum(parts):,.0f}"
        if cores == torch.get_num_threads():
            rate += f" (measured {batch / steps[0].wall:,.0f})"
        counts = (f"{count:.0f}" for count in step[4:])
        shares = (f"{part / sum(parts):.0%}" for part in parts)
        limit = "memory" if least > step.products else "cores"
        print_row(label, str(cores), rate, *counts, *shares, limit)
        label = ""


def main(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    parser.add_argument("--folder", type=Path, help="keep the files here for the next run")
    args = parser.parse_args(arguments)
    read = limits.read()
    bandwidth = read.work / race({"read": read.run})["read"].median
    machines = BANDWIDTHS | {torch.get_num_threads(): bandwidth}
    print(f"{cpuops.isa()}, {torch.get_num_threads()} threads")
    print_header(
        *("model", "cores", "tokens/s", "waits", "with idle cores", "median items"),
        *(
            "products",
            "attention and delta nets",
            "waits",
            "row steps",
            "Python",
            "products wait for",
        ),
    )
    with tempfile.TemporaryDirectory() as scratch:
        for name, kind, batch, length in CASES:
            label = f"{name} {kind}" + f", batch {batch}" * (batch > 1)
            label += f", after {length:,}" * (length > 16)
            path = random_file_named(Path(args.folder or scratch), f"{name} {kind}")
            predict(cpuops.load_gguf(path), label, batch, length, dict(sorted(machines.items())))
