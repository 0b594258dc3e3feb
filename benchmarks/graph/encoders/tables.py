"""Published encoders after `quantize` and `torch.compile(backend="cpuops")`, beside other engines.

The first run converts the peers' models, which takes minutes. The chart needs `error` and `speed`,
from this run or an earlier one.
"""

import argparse
import json
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from examples.diffusion_block import Block
from torch_cpuops.commands.timing import check_agreement, race

from ...measuring import machine
from ...measuring.report import Ratio, Row, print_table, speedup
from ...models.encoder_workloads import NAMES, Inputs, hush, load, workloads
from ...models.quantized import quantized
from . import chart
from .contenders import FLOAT, OURS, RAGGED, UNGUARDED, compiled, contenders
from .peers import PEERS, VERSIONS, Contender

BLOCK = "diffusion block"
QUERY = "1 × 12 tokens"
BACKENDS = ("cpuops", "inductor")
# What a dense model is timed on.
DENSE = {
    "MiniLM-L6": [QUERY, "8 × 128 tokens", "32 × 10 to 120 tokens"],
    "BERT-base": ["1 × 128 tokens"],
    "ViT-base": ["1 image"],
    "Whisper-base": ["1 clip"],
}


class Percent(float):
    def __str__(self) -> str:
        return f"{self:.1%}"


def error(args: argparse.Namespace) -> Iterator[Row]:
    """The relative L2 error of the last hidden states, without those of padding."""
    for model in _each(args.models):
        checked = workloads(model).checked
        ways = contenders(model, args.cache)
        ways.pop(UNGUARDED, None)
        exact = _states(ways.pop(FLOAT), checked)
        errors = {
            name: Percent(check_agreement(name, _states(way, checked), exact, 1.0))
            for name, way in ways.items()
        }
        yield {"model": model, **dict.fromkeys([OURS, RAGGED, *errors, *PEERS]), **errors}


def _states(contender: Contender, batches: list[Inputs]) -> Tensor:
    def of(inputs: Inputs) -> Tensor:
        states = torch.tensor(np.asarray(contender(inputs)()))
        mask = inputs.get("attention_mask", torch.ones(states.shape[:2]))
        return states[mask.bool()]

    return torch.cat([of(inputs) for inputs in batches])


def speed(args: argparse.Namespace) -> Iterator[Row]:
    for model in _each(args.models):
        ways = contenders(model, args.cache)
        for label, inputs in workloads(model).timed.items():
            mask = inputs.get("attention_mask")
            matters = {RAGGED: mask is not None and not mask.all(), UNGUARDED: label == QUERY}
            calls = {name: way(inputs) for name, way in ways.items() if matters.get(name, True)}
            times = race(calls, *((3 * args.rounds, 0.1) if label == QUERY else (args.rounds,)))
            others = [times[name] for name in PEERS if name in times]
            yield {
                "model": model,
                "inputs": label,
                **dict.fromkeys([OURS, *matters, *times, *PEERS]),
                **times,
                **{
                    f"speed-up {name}": speedup(times[name], *others) if name in times else None
                    for name in (OURS, *matters)
                },
            }


def block(args: argparse.Namespace) -> Iterator[Row]:
    """The example's block with random weights. The error is that of what it adds to its input."""
    dense, inputs = _dense_model(BLOCK)
    blocks = {
        "inductor": compiled(BLOCK, dense, "inductor"),
        "packed and compiled": compiled(BLOCK, quantized(dense, "R8")),
        "dense and compiled": compiled(BLOCK, dense),
        "eager": dense,
    }
    times = race({name: partial(each, **inputs) for name, each in blocks.items()}, args.rounds, 0.2)
    exact = dense(**inputs) - inputs["x"]
    for name, each in blocks.items():
        yield {
            "block": name,
            "time": times[name],
            "speed-up": speedup(times[name], times["inductor"]),
            "error": f"{check_agreement(name, each(**inputs) - inputs['x'], exact, 0.05):.1e}",
        }


def dense(args: argparse.Namespace) -> Iterator[Row]:
    """Float32 models under our backend, and under Inductor alone."""
    for model in _each(args.models):
        module, timed = load(model), workloads(model).timed
        ways = {backend: compiled(model, module, backend) for backend in BACKENDS}
        for label in DENSE[model]:
            calls = {name: partial(way, **timed[label]) for name, way in ways.items()}
            results = (call().last_hidden_state for call in calls.values())
            check_agreement(model, next(results), next(results), 1e-3)
            times = race(calls, 2 * args.rounds, 0.05)
            yield {"model": model, "inputs": label, **times, "speed-up": speedup(*times.values())}


def first_call(args: argparse.Namespace) -> Iterator[Row]:
    """Seconds for a float32 model, each in a new process and with an empty cache of Inductor's."""
    for model in args.models:
        seconds = {}
        for backend in BACKENDS:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), hush) as pool:
                seconds[backend] = round(pool.submit(_first_call, model, backend).result(), 1)
        yield {
            "model": model,
            **seconds,
            "speed-up": Ratio(seconds["inductor"] / seconds["cpuops"]),
        }


@torch.no_grad()
def _first_call(model: str, backend: str) -> float:
    module, inputs = _dense_model(model)
    with tempfile.TemporaryDirectory() as os.environ["TORCHINDUCTOR_CACHE_DIR"]:
        start = time.perf_counter()
        compiled(model, module, backend)(**inputs)
        return time.perf_counter() - start


def _dense_model(model: str) -> tuple[nn.Module, Inputs]:
    if model != BLOCK:
        return load(model), workloads(model).timed[DENSE[model][0]]
    torch.manual_seed(0)
    return Block().eval(), {"x": torch.randn(1, 1024, 768), "condition": torch.randn(1, 768)}


def _each(models: list[str]) -> Iterator[str]:
    for model in models:
        torch.compiler.reset()  # Models share code, of which Dynamo keeps only a few graphs.
        yield model


TABLES: dict[str, Callable[[argparse.Namespace], Iterator[Row]]] = {
    table.__name__: table for table in (error, speed, block, dense, first_call)
}


def main(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    parser.add_argument("--tables", nargs="*", choices=TABLES, default=list(TABLES))
    parser.add_argument("--models", nargs="+", choices=NAMES, default=list(NAMES))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--cache", type=Path, default=Path("build/encoders"), metavar="FOLDER")
    parser.add_argument("--chart", type=Path, metavar="SVG", help="as docs/encoders.svg")
    args = parser.parse_args(arguments)
    hush()
    setting = machine.describe() | VERSIONS
    print(", ".join(f"{name}: {value}" for name, value in setting.items()))
    args.cache.mkdir(parents=True, exist_ok=True)
    for table in args.tables:
        print(f"\n## {table}\n")
        with torch.no_grad():
            rows = print_table(TABLES[table](args))
        for model in {row.get("model") for row in rows} - {None}:
            own = [row for row in rows if row["model"] == model]
            (args.cache / f"{table}-{model}.json").write_text(json.dumps(own))
    if args.chart:
        errors, speeds = (_kept(args, table) for table in ("error", "speed"))
        chart.draw(errors, speeds, "{class}, {threads} threads".format_map(setting), args.chart)


def _kept(args: argparse.Namespace, table: str) -> list[Any]:
    paths = (args.cache / f"{table}-{model}.json" for model in args.models)
    return [row for path in paths for row in json.loads(path.read_text())]
