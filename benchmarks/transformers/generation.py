"""Decoding through `model.generate`: beside llama.cpp, by batch and threads, and in conversation.

    pip install gguf llama-cpp-python==0.3.38
    python -m benchmarks generation [decode] [batches] [threads] [turns] [attention]

Only `decode` needs llama.cpp itself, and the files that its quantizer makes.
"""

import argparse
import itertools
import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

import torch_cpuops as cpuops
from torch_cpuops.commands.timing import check_agreement, race, race_answers
from torch_cpuops.transformers import growing_cache

from ..gguf.files import file_of, moe_file
from ..measuring import limits
from ..measuring.answers import Tick, answer, answer_batch, tokens, weight_bytes
from ..measuring.llama_peer import llama_cpp, open_llama_cpp
from ..measuring.report import print_header, print_row

STEPS = 48
# The model, its type and the tokens before the answer.
CASES = [
    ("narrow", "PQ2_0", 16),
    ("SmolLM2-135M", "Q8_0", 16),
    ("SmolLM2-135M", "Q8_0", 3000),
    ("2B", "Q4_K_M", 16),
    ("2B", "PQ2_0", 16),
    ("MoE", "Q4_K_S", 16),
]


def path_of(folder: Path, name: str, kind: str) -> Path:
    return moe_file(folder, 4) if name == "MoE" else file_of(folder, name, kind)


def load(folder: Path, name: str, kind: str) -> Any:
    return cpuops.load_gguf(path_of(folder, name, kind), packed=True)


def decode(folder: Path, rounds: int) -> None:
    print_header(
        *("model", "after", "tokens/s", "16-bit cache", "llama.cpp", "waits a layer"),
        *("Python", "row steps", "delta nets", "GB/s of weights", "llama.cpp's", "read limit"),
    )
    for name, kind, length in CASES:
        model, prompt, steps = load(folder, name, kind), tokens(length), []

        def watched(
            tick: Tick, model: Any = model, prompt: Any = prompt, steps: Any = steps
        ) -> None:
            marks: list[list[float]] = []

            def mark() -> None:
                marks.append([time.perf_counter(), *torch.ops.cpuops._program_totals()])
                tick()

            answer(model, prompt, 1 + STEPS, mark)
            steps.append(np.subtract(marks[-1], marks[0]))

        def halved(tick: Tick, model: Any = model, prompt: Any = prompt) -> None:
            cache = growing_cache(model.config, torch.float16)
            answer(model, prompt, 1 + STEPS, tick, cache=cache)

        def read(tick: Tick) -> None:
            for _ in range(4):
                limits.read().run()
                tick()

        contenders = {"ours": watched, "halved": halved, "read": read}
        for theirs in ["TQ2_0", "Q2_0"] if kind == "PQ2_0" else [kind]:
            peer = open_llama_cpp(path_of(folder, name, theirs), n_ctx=length + 256)
            contenders[theirs] = partial(llama_cpp, peer, prompt, 1 + STEPS)
        rates = {
            key: 1 / later.median for key, (_, later) in race_answers(contenders, rounds).items()
        }
        ours, half, reads, *peers = rates.values()
        seconds, calls, layers, waits, native, products, attention, delta_nets = np.median(steps, 0)
        if calls != STEPS:
            raise RuntimeError("the model did not run in the plan")
        print_row(
            *(f"{name} {kind}", f"{length:,}"),
            *(f"{rate:.1f} ({rate / max(peers):.2f}×)" for rate in (ours, half)),
            *(f"{max(peers):.1f}", f"{waits / layers:.1f}"),
            f"{1 - native / seconds:.0%}",
            f"{(native - products - attention - delta_nets) / seconds:.0%}",
            f"{delta_nets / seconds:.0%}",
            *(f"{rate * weight_bytes(model) / 1e9:.1f}" for rate in (ours, max(peers))),
            f"{reads * limits.read().work / 1e9:.1f}",
        )


def on_threads(model: Any, batch: int, threads: int, tick: Tick) -> None:
    torch.set_num_threads(threads)
    answer_batch(model, batch, 17, tick)


def sweep(folder: Path, rounds: int, title: str, settings: dict[int, tuple[int, int]]) -> None:
    """`settings` has each column's batch and threads."""
    print_header(title, *map(str, settings))
    threads = torch.get_num_threads()
    for name, kind in dict.fromkeys(case[:2] for case in CASES):
        model = load(folder, name, kind)
        contenders = {str(key): partial(on_threads, model, *each) for key, each in settings.items()}
        timings = zip(settings.values(), race_answers(contenders, rounds).values(), strict=True)
        print_row(
            f"{name} {kind}", *(f"{batch / later.median:.1f}" for (batch, _), (_, later) in timings)
        )
    torch.set_num_threads(threads)


def batches(folder: Path, rounds: int) -> None:
    settings = {batch: (batch, torch.get_num_threads()) for batch in (1, 2, 4, 8, 16)}
    sweep(folder, rounds, "tokens/s, by the batch", settings)


def threads(folder: Path, rounds: int) -> None:
    cores = os.cpu_count() or 1
    settings = {count: (1, count) for count in (1, cores, 2 * cores, 4 * cores, 8 * cores)}
    sweep(folder, rounds, "tokens/s, by the threads", settings)


def turns(folder: Path, rounds: int) -> None:
    """The second turn drops the prompt's last four tokens, and has 64 others for the answer."""
    print_header("first token, s", "2,000 tokens", "the next turn", "ratio", "MB kept")
    first = tokens(2000)
    second = first[:-4] + tokens(64, seed=1) + tokens(32, seed=2)
    for name, kind in (("SmolLM2-135M", "Q8_0"), ("2B", "Q4_K_M")):
        prefixes, seconds = cpuops.PrefixCache(load(folder, name, kind)), []
        for prompt in (first, second) * rounds:
            if prompt is first:
                prefixes.clear()
            times = [time.perf_counter()]
            answer(prefixes, prompt, 8, lambda times=times: times.append(time.perf_counter()))
            seconds.append(times[1] - times[0])
        cold, warm = np.median(np.reshape(seconds, (-1, 2)), 0)
        print_row(
            f"{name} {kind}",
            f"{cold:.2f}",
            f"{warm:.2f}",
            f"{cold / warm:.0f}×",
            f"{prefixes.nbytes / 1e6:.0f}",
        )


def attention(_: Path, rounds: int) -> None:
    """One token after 3,000, from memory. PyTorch gets each group as the queries of one head."""
    print_header("heads, key heads, size", "cache", "decode_attention", "PyTorch's", "ratio")
    shapes = [(9, 3, 64), (32, 32, 64), (16, 8, 128), (8, 2, 256)]
    for (heads, key_heads, size), dtype in itertools.product(
        shapes, (torch.float32, torch.float16)
    ):
        q, shape = torch.randn(1, heads, 1, size).to(dtype), (2, 1, key_heads, 3000, size)
        count = (1 << 28) // (np.prod(shape) * dtype.itemsize)
        caches = itertools.cycle([tuple(torch.randn(shape).to(dtype)) for _ in range(count)])
        functions = [
            partial(cpuops.decode_attention, q),
            partial(F.scaled_dot_product_attention, q.view(1, key_heads, -1, size)),
        ]
        cache = next(caches)
        check_agreement("decode_attention", *(f(*cache).flatten() for f in functions), 2e-3)
        contenders = {str(f): lambda f=f, caches=caches: f(*next(caches)) for f in functions}
        ours, theirs = race(contenders, rounds, turn=0.1).values()
        cells = (f"{heads}, {key_heads}, {size}", str(dtype).removeprefix("torch."))
        print_row(*cells, str(ours), str(theirs), f"{theirs.median / ours.median:.1f}×")


def main(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    parts: dict[str, Callable[[Path, int], None]] = {
        part.__name__: part for part in (decode, batches, threads, turns, attention)
    }
    parser.add_argument("parts", nargs="*", help=f"{', '.join(parts)} (all)")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", type=Path, help="keep the files here for the next run")
    args = parser.parse_args(arguments)
    if not set(args.parts) <= set(parts):
        parser.error(f"the parts are {', '.join(parts)}")
    print(f"{cpuops.isa()}, {torch.get_num_threads()} threads")
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.parts or parts:
            parts[name](Path(args.folder or scratch), args.rounds)
