"""A GGUF model, loaded by `load_gguf` and by llama.cpp.

    pip install gguf llama-cpp-python==0.3.38
    python -m benchmarks gguf [speed] [load] [quality] [--model NAME] [--type TYPE ...]

The models 2B and 27B have random weights: Bonsai-2's shape in a ternary type, else Qwen3.5's.
So have Gemma-3-1B, in Q4_0, and four layers of gpt-oss-20b, in MXFP4.
`load` reads /proc, so it needs Linux.
"""

import argparse
import multiprocessing
import re
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import torch_cpuops as cpuops
from torch_cpuops.commands.timing import race_answers
from torch_cpuops.transformers import describe_plan

from ..measuring.answers import answer, tokens
from ..measuring.llama_peer import llama_cpp, open_llama_cpp
from .files import MODELS, QUANTIZED, REAL, TYPES, file_of
from .quality import compare_quality
from .random_model import BLOCK_TYPES

PROMPT = tokens(256)
DECODE_STEPS = 32

Files = Callable[[str], Path]


def load_planned(path: Path) -> Any:
    model = cpuops.load_gguf(path, packed=True)
    if (plan := describe_plan(model)).left:
        raise RuntimeError(f"this model would run slower than it should:\n{plan}")
    return model


def speed(files: Files, kind: str, args: argparse.Namespace) -> None:
    model = load_planned(files(kind))
    peers = {
        f"llama.cpp {theirs}": partial(llama_cpp, open_llama_cpp(files(theirs)))
        for theirs in (["TQ2_0", "Q2_0"] if kind in BLOCK_TYPES else [kind])
    }
    answers = {"torch-cpuops": partial(answer, model), **peers}
    for each in answers.values():
        each(PROMPT[:8], 2, lambda: None)
    contenders = {name: partial(each, PROMPT, 1 + DECODE_STEPS) for name, each in answers.items()}
    rates = {
        name: (len(PROMPT) / first.median, 1 / later.median)
        for name, (first, later) in race_answers(contenders, args.rounds).items()
    }
    best_peer = np.max([rates[name] for name in peers], axis=0)
    print(f"tokens/s, median of {args.rounds}, and the ratio to the faster llama.cpp")
    print(f"{'':24}{f'prefill {len(PROMPT)}':>16}{f'decode {DECODE_STEPS}':>16}")
    for name, rate in rates.items():
        cells = (f"{a:8.1f} ({a / b:.2f}x)" for a, b in zip(rate, best_peer, strict=True))
        print(f"{name:24}{''.join(cells)}")


def load(files: Files, kind: str, args: argparse.Namespace) -> None:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh_process:
        fresh_process.submit(report_load, files(kind), args.threads).result()


def report_load(path: Path, threads: int) -> None:
    from transformers import (  # noqa: F401 (not timed)
        AutoModelForCausalLM,
        Gemma3TextModel,
        GptOssModel,
        LlamaModel,
        Qwen3_5Model,
        Qwen3_5MoeModel,
    )

    def resident(field: str) -> int:
        status = Path("/proc/self/status").read_text()
        return 1024 * int(re.findall(rf"{field}:\s*(\d+)", status)[0])

    torch.set_num_threads(threads)
    size, before, start = path.stat().st_size, resident("VmRSS"), time.perf_counter()
    model = cpuops.load_gguf(path, packed=True)
    seconds, loading = time.perf_counter() - start, resident("VmHWM") - before
    answer(model, PROMPT[:16], 4, lambda: None)
    running = resident("VmHWM") - before
    print(f"{path.name}, {size / 1e6:.0f} MB, loads in {seconds:.1f} s")
    print(
        f"peak resident memory, over the {before / 1e6:.0f} MB after imports: "
        f"{loading / size:.2f}x the file while loading, {running / size:.2f}x after a short answer"
    )


def quality(files: Files, kind: str, args: argparse.Namespace) -> None:
    theirs = files("Q2_0" if kind in BLOCK_TYPES else kind)  # which holds the same weights as PQ2_0
    compare_quality(files(kind), theirs, args.tokens, REAL.get(args.model))


def main(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    parts = {"speed": speed, "load": load, "quality": quality}
    parser.add_argument("parts", nargs="*", help="speed, load or quality (all three)")
    parser.add_argument("--model", choices=MODELS, default="SmolLM2-135M")
    parser.add_argument("--type", nargs="+", choices=TYPES, default=QUANTIZED)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=2048, help="of text, for `quality`")
    parser.add_argument("--folder", type=Path, help="keep the files here for the next run")
    args = parser.parse_args(arguments)
    if not set(args.parts) <= set(parts):
        parser.error(f"the parts are {', '.join(parts)}")
    torch.set_num_threads(args.threads)

    with tempfile.TemporaryDirectory() as scratch:
        files = partial(file_of, Path(args.folder or scratch), args.model)
        for kind in args.type:
            print(f"\n{args.model} {kind}, {cpuops.isa()}, {args.threads} threads")
            for name in args.parts or parts:
                parts[name](files, kind, args)
