"""R8 beside Q8_0 and `quantize_dynamic`: one product, language models' error, and memory."""

import argparse
import copy
import multiprocessing
import warnings
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn

import torch_cpuops as cpuops
from torch_cpuops.commands.timing import check_agreement, race

from ..measuring import limits, machine
from ..measuring.memory import peak_growth
from ..measuring.report import Ratio, Row, Share, print_table, speedup
from .encoder_workloads import NAMES, TEXT, hush, load

LANGUAGE_MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct")
SHAPES = ((384, 384), (1536, 384), (3072, 768), (768, 3072), (8192, 2048))
DYNAMIC = "quantize_dynamic"


def quantized(dense: nn.Module, format: str) -> nn.Module:
    if format == DYNAMIC:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that it is deprecated
            return torch.ao.quantization.quantize_dynamic(dense)
    cpuops.quantize(model := copy.deepcopy(dense), format)
    return model


def product(_: list[str]) -> Iterator[Row]:
    """One layer with a bias, from float32 to float32."""
    peak = limits.wide_int8()
    for outputs, inputs in SHAPES:
        dense = nn.Sequential(nn.Linear(inputs, outputs))
        layers = {format: quantized(dense, format)[0] for format in ("R8", "Q8_0", DYNAMIC)}
        for rows in (1, 4, 16, 128, 1024):
            x = torch.randn(rows, inputs)
            for format, layer in layers.items():
                check_agreement(format, layer(x), dense(x), 0.04)
            calls = {format: partial(layer, x) for format, layer in layers.items()}
            times = race({**calls, "peak": peak.run}, 7)
            rate = peak.work / times.pop("peak").median
            yield {
                "shape": f"{outputs} × {inputs}",
                "rows": rows,
                **times,
                **{f"over {peer}": speedup(times["R8"], times[peer]) for peer in ("Q8_0", DYNAMIC)},
                "of int8 peak": Share(2 * x.numel() * outputs / times["R8"].median / rate),
            }


def divergence(_: list[str]) -> Iterator[Row]:
    """The mean KL divergence from float32, on four pieces of 512 tokens."""
    for name in LANGUAGE_MODELS:
        dense = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        tokens = transformers.AutoTokenizer.from_pretrained(name)(
            TEXT, return_tensors="pt"
        ).input_ids
        pieces = [piece[:, :512] for piece in tokens.chunk(4, 1)]

        def log_chances(model: Any, pieces: list[Tensor] = pieces) -> Tensor:
            return torch.cat([model(piece).logits.log_softmax(-1) for piece in pieces])

        exact = log_chances(dense)
        nats = {
            format: float(
                (exact.exp() * (exact - log_chances(quantized(dense, format)))).sum(-1).mean()
            )
            for format in ("R8", "Q8_0", DYNAMIC)
        }
        cells = {format: f"{value:.4f}" for format, value in nats.items()}
        yield {"model": name, **cells, "R8 over Q8_0": Ratio(nats["R8"] / nats["Q8_0"])}


def memory(models: list[str]) -> Iterator[Row]:
    for name in models:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), hush) as pool:
            yield pool.submit(_memory_row, name).result()


def _memory_row(name: str) -> Row:
    """How far the process's peak rises over the loaded model, whose weights are all in memory."""
    model = load(name)
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()
    sizes = [parameter.nbytes / 1e6 for parameter in model.parameters()]
    del parameter
    cpuops.quantize(nn.Sequential(nn.Linear(256, 256)))  # loads the code
    _, growth = peak_growth(partial(cpuops.quantize, model))
    return {
        "model": name,
        "MB": round(sum(sizes)),
        "two of its largest layer": round(2 * max(sizes)),
        "more while packing": round(growth / 1e6),
    }


TABLES = {table.__name__: table for table in (product, divergence, memory)}


def main(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument("--models", nargs="+", choices=NAMES, default=list(NAMES))
    args = parser.parse_args(arguments)
    hush()
    print(", ".join(f"{name}: {value}" for name, value in machine.describe().items()))
    with torch.no_grad():
        for table in args.tables:
            print(f"\n## {table}\n")
            print_table(TABLES[table](args.models))
