"""`packed.quantize` beside llama.cpp's quantizer, on a model's weights: error, time and KL."""

import argparse
import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from torch_cpuops import packed
from torch_cpuops.commands.timing import race
from torch_cpuops.packed.quantizers import WRITTEN

from ..gguf.quality import CONTEXT, TEXT
from ..measuring import machine
from ..measuring.ggml_quantizer import ggml_quantize
from ..measuring.report import Ratio, Row, print_table, speedup

SIDES = {"cpuops": packed.quantize, "llama.cpp": ggml_quantize}
Quantize = Callable[[Tensor, str], Tensor]


def _matrices(model: nn.Module) -> dict[str, Tensor]:
    return {name: weight for name, weight in model.named_parameters() if weight.dim() == 2}


def _in_blocks(weight: Tensor, format: str) -> Tensor:
    """Rows that the block does not divide are joined, so that every format meets every matrix."""
    size = packed.describe(format).block_weights
    return weight.view(-1, size) if weight.shape[1] % size else weight


def _rounded(weight: Tensor, format: str, quantize: Quantize) -> Tensor:
    return packed.dequantize(quantize(_in_blocks(weight, format), format), format).view_as(weight)


def error(model: nn.Module, args: argparse.Namespace) -> Iterator[Row]:
    """The root of the mean squared error, over that of the weights."""
    weights = list(_matrices(model).values())[:: args.every]
    for format in args.formats:
        ours, theirs = (
            torch.stack([(_rounded(w, format, side) - w).norm() / w.norm() for w in weights])
            for side in SIDES.values()
        )
        yield {
            "format": format,
            "cpuops": f"{ours.mean():.3%}",
            "llama.cpp": f"{theirs.mean():.3%}",
            "ratio": f"{ours.mean() / theirs.mean():.3f}",
            "in the worst matrix": f"{(ours / theirs).max():.3f}",
        }


def speed(model: nn.Module, args: argparse.Namespace) -> Iterator[Row]:
    """On the first weights of the largest matrix, as rows of 2048."""
    weights = max(_matrices(model).values(), key=Tensor.numel).flatten()
    rows = weights[: min(len(weights) // 2048, 4096) * 2048].view(-1, 2048)
    for format in args.formats:
        times = race({name: partial(side, rows, format) for name, side in SIDES.items()}, 5)
        yield {"format": format, **times, "speed-up": speedup(*times.values())}


def divergence(model: Any, args: argparse.Namespace) -> Iterator[Row]:
    """The mean KL divergence from the original, with only the weights rounded."""
    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(args.model).encode(TEXT))
    pieces = [piece[None, :CONTEXT] for piece in tokens.chunk(max(args.tokens // CONTEXT, 1))]
    exact, rounded = [model(piece).logits.log_softmax(-1) for piece in pieces], copy.deepcopy(model)

    def nats(mixture: packed.Mixture, format: str, quantize: Quantize) -> float:
        for name, weight in _matrices(model).items():
            own = format if format in WRITTEN else mixture.format_of(name, weight.shape[1])
            rounded.get_parameter(name).copy_(_rounded(weight, own, quantize))
        pairs = zip(exact, (rounded(piece).logits.log_softmax(-1) for piece in pieces), strict=True)
        return float(torch.stack([(p.exp() * (p - q)).sum(-1).mean() for p, q in pairs]).mean())

    for format in args.mixtures:
        mixture = packed.Mixture.of(model, format)
        ours, theirs = (nats(mixture, format, side) for side in SIDES.values())
        cells = {"cpuops": f"{ours:.4f}", "llama.cpp": f"{theirs:.4f}"}
        yield {"format": format, **cells, "ratio": Ratio(ours / theirs)}


TABLES = {table.__name__: table for table in (error, speed, divergence)}


def main(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument("--formats", nargs="+", choices=WRITTEN, default=WRITTEN)
    parser.add_argument("--mixtures", nargs="+", choices=packed.FILE_TYPES, default=["Q4_K_M"])
    parser.add_argument("--every", type=int, default=1, help="take every Nth matrix for the error")
    parser.add_argument("--tokens", type=int, default=2048, help="for the divergence")
    args = parser.parse_args(arguments)
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    print(", ".join(f"{name}: {value}" for name, value in machine.describe().items()))
    with torch.no_grad():
        for table in args.tables:
            print(f"\n## {table}\n")
            print_table(TABLES[table](model, args))
