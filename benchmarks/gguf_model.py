"""A model of Bonsai-2's shape with random weights, loaded by `load_gguf` and by llama.cpp.

    pip install gguf llama-cpp-python==0.3.38
    python benchmarks/gguf_model.py [speed] [load] [kl] [--shape 27B] [--folder DIR]

`load` reads /proc, so it needs Linux.
"""

import argparse
import functools
import itertools
import multiprocessing
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from gguf_random_model import BLOCK_TYPES, SHAPES, VOCABULARY, write_model

import torch_cpuops as cpuops
from torch_cpuops.gguf import load_gguf
from torch_cpuops.transformers import Sampling, prepare_step, stream_tokens

PROMPT = np.random.default_rng(0).integers(VOCABULARY - 1, size=256).tolist()
DECODE_STEPS = 32

Files = Callable[[str], Path]
# Answers a prompt greedily, and returns the time at which each token was ready.
Contender = Callable[[list[int], int], list[float]]


def times_of(tokens: Iterator[int], count: int) -> list[float]:
    return [time.perf_counter() for _ in itertools.islice(tokens, count)]


def command_line(model: Any, prompt: list[int], count: int) -> list[float]:
    return times_of(stream_tokens(model, prompt, Sampling(), step=prepare_step(model)), count)


def model_generate(model: Any, prompt: list[int], count: int) -> list[float]:
    times: list[float] = []
    clock = SimpleNamespace(put=lambda _: times.append(time.perf_counter()), end=lambda: None)
    model.generate(torch.tensor([prompt]), max_new_tokens=count, eos_token_id=None, streamer=clock)
    return times[1:]  # A streamer gets the prompt first.


def open_llama_cpp(path: Path, threads: int, **options: Any) -> Any:
    from llama_cpp import Llama

    # Flash attention is off by default in these bindings, and faster.
    options |= {"n_threads": threads, "n_threads_batch": threads, "flash_attn": True}
    return Llama(str(path), verbose=False, **options)


def llama_cpp_contender(path: Path, threads: int) -> Contender:
    from llama_cpp import llama_get_logits_ith

    model = open_llama_cpp(path, threads)

    def tokens(pending: list[int]) -> Iterator[int]:
        model.reset()
        while True:
            model.eval(pending)
            logits = llama_get_logits_ith(model.ctx, -1)
            pending = [int(np.ctypeslib.as_array(logits, (VOCABULARY,)).argmax())]
            yield pending[0]

    return lambda prompt, count: times_of(tokens(prompt), count)


def speed(files: Files, args: argparse.Namespace) -> None:
    model = load_gguf(files("PQ2_0"))
    peers = {
        f"llama.cpp {kind}": llama_cpp_contender(files(kind), args.threads)
        for kind in ("TQ2_0", "Q2_0")
    }
    contenders: dict[str, Contender] = {
        "torch-cpuops generate": functools.partial(command_line, model),
        "load_gguf(...).generate": functools.partial(model_generate, model),
        **peers,
    }
    for contender in contenders.values():
        contender(PROMPT[:8], 2)
    rounds: dict[str, list[tuple[float, float]]] = {name: [] for name in contenders}
    for _ in range(args.rounds):
        for name, contender in contenders.items():
            time.sleep(0.2)  # The last contender's threads spin for a while.
            start = time.perf_counter()
            first, *later = contender(PROMPT, 1 + DECODE_STEPS)
            rounds[name].append((len(PROMPT) / (first - start), len(later) / (later[-1] - first)))

    rates = {name: np.median(results, axis=0) for name, results in rounds.items()}
    best_peer = np.max([rates[name] for name in peers], axis=0)
    print(f"tokens/s, median of {args.rounds}, and the ratio to the faster llama.cpp")
    print(f"{'':24}{f'prefill {len(PROMPT)}':>16}{f'decode {DECODE_STEPS}':>16}")
    for name, rate in rates.items():
        cells = (
            f"{ours:8.1f} ({ours / peer:.2f}x)" for ours, peer in zip(rate, best_peer, strict=True)
        )
        print(f"{name:24}{''.join(cells)}")


def load(files: Files, args: argparse.Namespace) -> None:
    path = files(args.type)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh_process:
        fresh_process.submit(report_load, path, args.threads).result()


def report_load(path: Path, threads: int) -> None:
    from transformers import AutoModelForCausalLM, Qwen3_5ForCausalLM  # noqa: F401 (not timed)

    def resident(field: str) -> int:
        return 1024 * int(
            re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]
        )

    torch.set_num_threads(threads)
    size, before, start = path.stat().st_size, resident("VmRSS"), time.perf_counter()
    model = load_gguf(path)
    seconds, loading = time.perf_counter() - start, resident("VmHWM") - before
    command_line(model, PROMPT[:16], 4)
    running = resident("VmHWM") - before
    print(f"{path.name}, {size / 1e6:.0f} MB, loads in {seconds:.1f} s")
    print(
        f"peak resident memory, over the {before / 1e6:.0f} MB after imports: "
        f"{loading / size:.2f}x the file while loading, {running / size:.2f}x after a short answer"
    )


@torch.inference_mode()
def kl(files: Files, args: argparse.Namespace) -> None:
    def logits(activations: str) -> torch.Tensor:
        return load_gguf(files("PQ2_0"), activations=activations)(torch.tensor([PROMPT])).logits[0]

    # The Q2_0 file holds the same weights, and llama.cpp rounds activations to int8 too.
    peer = open_llama_cpp(files("Q2_0"), args.threads, logits_all=True)
    peer.eval(PROMPT)
    rounded = {"int8": logits("int8"), "llama.cpp Q2_0": torch.tensor(peer.scores[: len(PROMPT)])}
    exact = logits("float").log_softmax(-1)
    for name, other in rounded.items():
        divergence = (exact.exp() * (exact - other.log_softmax(-1))).sum(-1)
        agreement = (exact.argmax(-1) == other.argmax(-1)).float().mean()
        print(
            f"KL(float || {name}) over {len(PROMPT)} positions: mean {divergence.mean():.4f}, "
            f"largest {divergence.max():.4f} nats; the same top token at {agreement:.1%}"
        )


def main() -> None:
    parts = {"speed": speed, "load": load, "kl": kl}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help="speed, load or kl (all three)")
    parser.add_argument("--shape", choices=SHAPES, default="2B")
    parser.add_argument("--type", choices=BLOCK_TYPES, default="PQ2_0", help="the file for `load`")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", type=Path, help="keep the files here for the next run")
    args = parser.parse_args()
    if not set(args.parts) <= set(parts):
        parser.error(f"the parts are {', '.join(parts)}")
    torch.set_num_threads(args.threads)
    print(f"Bonsai-2 {args.shape}'s shape, {cpuops.isa()}, {args.threads} threads")

    with tempfile.TemporaryDirectory() as scratch:

        def files(block_type: str) -> Path:
            path = Path(args.folder or scratch, f"{args.shape}-{block_type}.gguf")
            if not path.exists():
                write_model(path.with_suffix(".part"), SHAPES[args.shape], block_type)
                path.with_suffix(".part").rename(path)
            return path

        for name in args.parts or parts:
            parts[name](files, args)


if __name__ == "__main__":
    main()
