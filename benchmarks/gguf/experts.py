"""Layers of Qwen3.5-35B-A3B's shape in Q4_K_S, loaded by `load_gguf` and by llama.cpp.

    pip install gguf llama-cpp-python==0.3.38
    python -m benchmarks experts [speed] [load] [--layers N] [--no-peer]

The weights are random. The file takes 0.7 GB, and 0.48 GB more for each layer.
`load` reads /proc, so it needs Linux.
"""

import argparse
import multiprocessing
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import torch_cpuops as cpuops
from torch_cpuops.commands.timing import check_agreement, race_answers

from ..measuring.answers import Tick, generate
from ..measuring.llama_peer import open_llama_cpp
from ..measuring.report import print_header, print_row
from .files import moe_file
from .model import load_planned, report_load

BATCHES = (1, 2, 4, 8, 16, 32, 128, 512)
# Both sides round activations, each in its own way, and that changes a few choices of expert.
AGREEMENT = 0.1

# Gives the last token's logits, from an empty cache, and ticks before and after the pass.
Forward = Callable[[list[int], Tick], Tensor]


def our_forward(model: Any, tokens: list[int], tick: Tick) -> Tensor:
    options = {"output_logits": True, "return_dict_in_generate": True}
    return generate(model, torch.tensor([tokens]), 1, tick, **options).logits[0][0]


def llama_cpp_forward(peer: Any, tokens: list[int], tick: Tick) -> Tensor:
    from llama_cpp import llama_get_logits_ith

    peer.reset()
    tick()
    peer.eval(tokens)
    logits = llama_get_logits_ith(peer.ctx, -1)
    tick()
    return torch.from_numpy(np.ctypeslib.as_array(logits, (peer.n_vocab(),)).copy())


def set_threads(threads: int, peer: Any) -> None:
    torch.set_num_threads(threads)
    if peer is not None:
        from llama_cpp import llama_set_n_threads

        llama_set_n_threads(peer.ctx, threads, threads)


def thread_counts(most: int) -> list[int]:
    return sorted({*(1 << power for power in range(most.bit_length())), most})


@torch.inference_mode()
def race_table(
    forwards: dict[str, Forward], peer: Any, vocabulary: int, args: argparse.Namespace
) -> None:
    generator = np.random.default_rng(0)

    def fresh_tokens(count: int) -> list[int]:
        """New on every call, so that the last call's experts are not the ones wanted."""
        return generator.integers(vocabulary, size=count).tolist()

    def run(forward: Forward, count: int, tick: Tick) -> None:
        forward(fresh_tokens(1), lambda: None)  # wakes the threads
        forward(fresh_tokens(count), tick)

    if peer is not None:
        prompts = [fresh_tokens(count) for count in (1, 4, 16, 32)]
        ours, theirs = (
            torch.stack([forward(each, lambda: None) for each in prompts])
            for forward in forwards.values()
        )
        error = check_agreement("torch-cpuops, beside llama.cpp,", ours, theirs, AGREEMENT)
        print(f"logits are within {error:.1%} of llama.cpp's (relative L2)")
    print(f"tokens/s by the tokens in a pass, median of {args.rounds} rounds")
    print_header("threads", "", *map(str, BATCHES))
    for threads in thread_counts(args.threads):
        set_threads(threads, peer)
        rates: dict[str, list[float]] = {name: [] for name in forwards}
        for count in BATCHES:
            contenders = {name: partial(run, forward, count) for name, forward in forwards.items()}
            for name, (_, timing) in race_answers(contenders, args.rounds).items():
                rates[name].append(count / timing.median)
        for name, row in rates.items():
            print_row(str(threads), name, *(f"{rate:,.1f}" for rate in row))
        if peer is not None:
            print_row(
                str(threads),
                "ratio",
                *(f"{a / b:.2f}×" for a, b in zip(*rates.values(), strict=True)),
            )


def speed(path: Path, args: argparse.Namespace) -> None:
    model = load_planned(path)
    forwards, peer = {"torch-cpuops": partial(our_forward, model)}, None
    if not args.no_peer:
        most = max(BATCHES)
        peer = open_llama_cpp(path, n_ctx=2 * most, n_batch=most, n_ubatch=most)
        forwards["llama.cpp"] = partial(llama_cpp_forward, peer)
    race_table(forwards, peer, model.config.vocab_size, args)


def load(path: Path, args: argparse.Namespace) -> None:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh_process:
        fresh_process.submit(report_load, path, args.threads).result()


def main(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    parts = {"load": load, "speed": speed}
    parser.add_argument("parts", nargs="*", help="speed or load (both)")
    parser.add_argument("--layers", type=int, default=4, help="at least 4; the real model has 40")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads(), help="the most")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--no-peer", action="store_true", help="leave llama.cpp out")
    parser.add_argument("--folder", type=Path, help="keep the file here for the next run")
    args = parser.parse_args(arguments)
    if not set(args.parts) <= set(parts):
        parser.error(f"the parts are {', '.join(parts)}")
    if args.layers < 4:
        parser.error("--layers must be at least 4, since the fourth is the first with attention")
    torch.set_num_threads(args.threads)

    with tempfile.TemporaryDirectory() as scratch:
        path = moe_file(Path(args.folder or scratch), args.layers)
        print(f"{path.name}, {cpuops.isa()}")
        for name in args.parts or parts:
            parts[name](path, args)
