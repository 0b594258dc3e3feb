"""Layers of Qwen3.5-35B-A3B's shape in Q4_K_S, loaded by `load_gguf` and by llama.cpp.

    pip install gguf llama-cpp-python==0.3.38
    python benchmarks/moe_model.py [speed] [load] [--layers N] [--no-peer]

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
from gguf_files import moe_file
from gguf_model import report_load
from llama_peer import open_llama_cpp
from torch import Tensor

import torch_cpuops as cpuops
from torch_cpuops.commands.timing import check_agreement, race
from torch_cpuops.transformers import growing_cache
from torch_cpuops.transformers.generation.generate import plan_of

BATCHES = (1, 2, 4, 8, 16, 32, 128, 512)
# Both sides round activations, each in its own way, and that changes a few choices of expert.
AGREEMENT = 0.1

Forward = Callable[[list[int]], Tensor]  # the last token's logits, from an empty cache


def our_forward(model: Any) -> Forward:
    """The pass that `model.generate` makes."""
    plan = plan_of(model)
    if plan is None:
        raise RuntimeError("this model has no plan, so it would run slower than it should")
    return lambda tokens: plan(
        input_ids=torch.tensor([tokens]), cache=growing_cache(model.config), logits_to_keep=1
    ).logits[0, -1]


def llama_cpp_forward(peer: Any, tokens: list[int]) -> Tensor:
    from llama_cpp import llama_get_logits_ith

    peer.reset()
    peer.eval(tokens)
    logits = llama_get_logits_ith(peer.ctx, -1)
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

    def run(forward: Forward, count: int) -> None:
        forward(fresh_tokens(count))

    if peer is not None:
        prompts = [fresh_tokens(count) for count in (1, 4, 16, 32)]
        ours, theirs = (torch.stack([*map(forward, prompts)]) for forward in forwards.values())
        error = check_agreement("torch-cpuops, beside llama.cpp,", ours, theirs, AGREEMENT)
        print(f"logits are within {error:.1%} of llama.cpp's (relative L2)")
    print(f"tokens/s by the tokens in a pass, median of {args.rounds} rounds\n")
    print_row("threads", "", *map(str, BATCHES))
    print_row(*["---"] * (2 + len(BATCHES)))
    for threads in thread_counts(args.threads):
        set_threads(threads, peer)
        rates: dict[str, list[float]] = {name: [] for name in forwards}
        for count in BATCHES:
            contenders = {name: partial(run, forward, count) for name, forward in forwards.items()}
            for name, timing in race(contenders, args.rounds, turn=0.15).items():
                rates[name].append(count / timing.median)
        for name, row in rates.items():
            print_row(str(threads), name, *(f"{rate:,.1f}" for rate in row))
        if peer is not None:
            print_row(
                str(threads),
                "ratio",
                *(f"{a / b:.2f}×" for a, b in zip(*rates.values(), strict=True)),
            )


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def speed(path: Path, args: argparse.Namespace) -> None:
    model = cpuops.load_gguf(path, packed=True)
    forwards, peer = {"torch-cpuops": our_forward(model)}, None
    if not args.no_peer:
        most = max(BATCHES)
        peer = open_llama_cpp(path, n_ctx=2 * most, n_batch=most, n_ubatch=most)
        forwards["llama.cpp"] = partial(llama_cpp_forward, peer)
    race_table(forwards, peer, model.config.vocab_size, args)


def load(path: Path, args: argparse.Namespace) -> None:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh_process:
        fresh_process.submit(report_load, path, args.threads).result()


def main() -> None:
    parts = {"load": load, "speed": speed}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help="speed or load (both)")
    parser.add_argument("--layers", type=int, default=4, help="at least 4; the real model has 40")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads(), help="the most")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--no-peer", action="store_true", help="leave llama.cpp out")
    parser.add_argument("--folder", type=Path, help="keep the file here for the next run")
    args = parser.parse_args()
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


if __name__ == "__main__":
    main()
