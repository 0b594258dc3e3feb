"""The floors of `model.generate`, on random weights and through public names alone.

    python -m benchmarks floors --beside ../release --folder ~/models [PART ...]

`prefill`, `decode` and `experts` race this checkout against another built one, each in a process of
its own. `files` only writes the models, which take 10 GB. `memory` reads /proc, so it needs Linux.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

import torch_cpuops as cpuops
from torch_cpuops.commands.timing import race_answers
from torch_cpuops.transformers import describe_plan

from ...gguf.files import random_file_named
from ...measuring.answers import answer, tokens, weight_bytes
from ...measuring.report import Ratio, Row, Share, print_table
from . import tasks
from .shapes import LARGE, folder_of, packed_model
from .workers import in_new_process, worker

# What the table calls it, the task, its size, and the tokens in the time that it gives.
Case = tuple[str, Callable[[int, int], float], int, int]

_PROMPT: Case = ("a prompt of 256", tasks.prefill, 256, 256)
_STEPS: list[Case] = [("after 16", tasks.decode, 16, 1), ("a batch of 8", tasks.decode_batch, 8, 8)]
_LONG: list[Case] = [
    ("after 3,000", tasks.decode, 3000, 1),
    ("the next turn's 96", tasks.next_turn, 96, 96),
]
# For each part, each model's cases.
RACES: dict[str, dict[str, Sequence[Case]]] = {
    "prefill": {
        name: [_PROMPT] for name in ("SmolLM2-1.7B Q4_K_M", "2B Q4_K_M", "2B Q8_0", "2B PQ2_0")
    },
    "decode": {
        "narrow PQ2_0": _STEPS,
        "SmolLM2-135M Q8_0": _STEPS + _LONG,
        **dict.fromkeys(("2B Q4_K_M", "2B PQ2_0", "MoE Q4_K_S"), _STEPS),
    },
    "experts": {
        "MoE Q4_K_S": [
            (f"a pass of {n}", tasks.one_pass, n, n) for n in (1, 2, 4, 8, 16, 32, 128, 512)
        ]
    },
}


def beside(part: str, args: argparse.Namespace) -> Iterator[Row]:
    """Floor: 0.97× in each row. Rates are of each side's best round."""
    with worker() as ours, worker(args.beside) as theirs:
        sides = [ours, theirs]
        for name, cases in RACES[part].items():
            path = random_file_named(args.folder, name)
            for side in sides:
                side.submit(tasks.load, path).result()
            for title, task, size, count in cases:
                seconds: dict[Any, list[float]] = {side: [] for side in sides}
                for round_ in range(args.rounds):
                    for side in sides[:: -1 if round_ % 2 else 1]:
                        time.sleep(0.03)  # The other side's threads spin for a while.
                        seconds[side].append(side.submit(task, size, round_).result())
                ratios = (b / a for a, b in zip(*seconds.values(), strict=True))
                yield {
                    "model": name,
                    "work": title,
                    "tokens/s": f"{count / min(seconds[ours]):.1f}",
                    "the other's": f"{count / min(seconds[theirs]):.1f}",
                    "ratio": Ratio(min(seconds[theirs]) / min(seconds[ours])),
                    "the rounds' median": Ratio(statistics.median(ratios)),
                }


def decode_rates(models: dict[str, Any], rounds: int) -> dict[str, float]:
    contenders = {name: partial(answer, model, tokens(16), 25) for name, model in models.items()}
    return {name: 1 / later.best for name, (_, later) in race_answers(contenders, rounds).items()}


def bandwidth(args: argparse.Namespace) -> Iterator[Row]:
    """Floor: 90% of the Llama's GB/s, in Q4_0."""
    models = {name: packed_model(args.folder, name) for name in LARGE}
    rates = decode_rates(models, args.rounds)
    reads = {name: rate * weight_bytes(models[name]) for name, rate in rates.items()}
    for name, model in models.items():
        yield {
            "shape": name,
            "MB a token": round(weight_bytes(model) / 1e6),
            "tokens/s": f"{rates[name]:.1f}",
            "GB/s of weights": f"{reads[name] / 1e9:.1f}",
            "of the Llama's": Share(reads[name] / reads[LARGE[0]]),
            "modules outside the plan": len(describe_plan(model).left),
        }


def lora(args: argparse.Namespace) -> Iterator[Row]:
    """Floor: 85% of the base model's decoding, with rank 16 on all linear layers, in Q4_0."""
    import peft

    for name in LARGE[:2]:
        base, inner = (packed_model(args.folder, name) for _ in range(2))
        options = {"target_modules": "all-linear", "init_lora_weights": False}
        adapted = peft.get_peft_model(
            inner, peft.LoraConfig(r=16, task_type="CAUSAL_LM", **options)
        ).eval()
        plain, with_lora = decode_rates({"base": base, "lora": adapted}, args.rounds).values()
        yield {
            "shape": name,
            "tokens/s": f"{plain:.1f}",
            "with LoRA": f"{with_lora:.1f}",
            "share": Share(with_lora / plain),
            "if only bytes counted": Share(weight_bytes(base) / weight_bytes(adapted)),
            "modules outside the plan": len(describe_plan(inner).left),
        }


def plan(args: argparse.Namespace) -> Iterator[Row]:
    """Floors: 1 s to build it for 30 layers, in a new process, and 2 ms a layer to check it."""
    name = "SmolLM2-135M Q8_0"
    first, later, layers, left = in_new_process(
        tasks.plan_times, random_file_named(args.folder, name)
    )
    yield {
        "model": name,
        "layers": layers,
        "building, s": f"{first:.2f}",
        "checking, ms a layer": f"{1e3 * later / layers:.2f}",
        "modules outside the plan": left,
    }


def memory(_: argparse.Namespace) -> Iterator[Row]:
    """Floor: no more than the stock model. SmolLM2-135M's shape answers with 16 tokens."""
    works = {"4 beams after 512": (1, 512, 4), "128 prompts of 16": (128, 16, 1)}
    for title, sizes in works.items():
        ours, stock = (in_new_process(tasks.peak_bytes, packs, *sizes) for packs in (True, False))
        yield {
            "work": title,
            "growth of resident memory, MB": round(ours / 1e6),
            "stock": round(stock / 1e6),
            "ratio": Ratio(ours / stock),
        }


def files(args: argparse.Namespace) -> Iterator[Row]:
    """Each is written only if it is not there yet."""
    names = dict.fromkeys(name for models in RACES.values() for name in models)
    for name in names:
        yield {"file": random_file_named(args.folder, name)}
    for name in LARGE:
        yield {"file": folder_of(args.folder, name)}


def main(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    parts: dict[str, Any] = {name: partial(beside, name) for name in RACES}
    parts |= {part.__name__: part for part in (bandwidth, lora, plan, memory, files)}
    parser.add_argument("parts", nargs="*", help=f"{', '.join(parts)} (all but the last)")
    parser.add_argument("--beside", type=Path, help="another built checkout, such as a release")
    parser.add_argument("--folder", type=Path, help="keep the models here for the next run")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_intermixed_args(arguments)
    chosen = args.parts or list(parts)[:-1]
    if not set(chosen) <= set(parts):
        parser.error(f"the parts are {', '.join(parts)}")
    if RACES.keys() & chosen and not (args.beside and (args.beside / "torch_cpuops").is_dir()):
        parser.error(f"{', '.join(RACES)} need --beside, the folder of another checkout")
    transformers.logging.disable_progress_bar()
    print(f"{cpuops.isa()}, {torch.get_num_threads()} threads")
    with tempfile.TemporaryDirectory() as scratch:
        args.folder = args.folder or Path(scratch)
        for name in chosen:
            print(f"\n## {name}\n\n{(beside if name in RACES else parts[name]).__doc__}\n")
            print_table(parts[name](args))
