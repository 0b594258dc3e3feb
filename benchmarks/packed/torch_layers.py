"""torch's recurrent and transformer layers: packed, in float32 and under `quantize_dynamic`.

python -m benchmarks torch-layers lstm gru cells transformer

The error is relative to float32, on random weights and inputs.
"""

import argparse
import copy
import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import torch_cpuops as cpuops
from torch_cpuops.commands.timing import race

Case = tuple[str, nn.Module, tuple[Tensor | None, ...]]

STEPS = 64
SIZES = [(width, batch) for width in (64, 256, 1024) for batch in (1, 32)]


def sequences(kind: type[nn.Module]) -> Iterator[Case]:
    for width, batch in SIZES:
        label = f"{kind.__name__}({width}), {batch} × {STEPS}"
        yield label, kind(width, width), (torch.randn(STEPS, batch, width),)


def cells() -> Iterator[Case]:
    for width, batch in SIZES:
        x, hidden, cell = torch.randn(3, batch, width)
        yield f"LSTMCell({width}), {batch}", nn.LSTMCell(width, width), (x, (hidden, cell))  # type: ignore[misc]
        yield f"GRUCell({width}), {batch}", nn.GRUCell(width, width), (x, hidden)


def transformers() -> Iterator[Case]:
    for width, batch, tokens in (
        (64, 1, 16),
        (64, 32, 64),
        (256, 1, 16),
        (256, 8, 128),
        (768, 1, 128),
    ):
        x, memory = torch.randn(2, batch, tokens, width)
        sizes, shape = (width, max(width // 64, 2), 4 * width), f"({width}), {batch} × {tokens}"
        encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(*sizes, batch_first=True), 2)
        yield f"encoder{shape}", encoder, (x,)
        if batch > 1:
            lengths = torch.linspace(tokens, tokens // 8, batch)
            yield (
                f"encoder{shape}, padded",
                encoder,
                (x, None, torch.arange(tokens) >= lengths[:, None]),
            )
        yield (
            f"decoder layer{shape}",
            nn.TransformerDecoderLayer(*sizes, batch_first=True),
            (x, memory),
        )
        yield f"attention{shape}", nn.MultiheadAttention(*sizes[:2], batch_first=True), (x, x, x)


SUITES = {
    "lstm": partial(sequences, nn.LSTM),
    "gru": partial(sequences, nn.GRU),
    "cells": cells,
    "transformer": transformers,
}


def first_tensor(result: Any) -> Tensor:
    return result if isinstance(result, Tensor) else result[0]


def compare(
    label: str, layer: nn.Module, inputs: tuple[Any, ...], args: argparse.Namespace
) -> None:
    dense = nn.Sequential(layer).eval()
    cpuops.quantize(packed := copy.deepcopy(dense), args.format)
    models = {"packed": packed, "float32": dense}
    if isinstance(layer, nn.RNNBase | nn.RNNCellBase):  # Its encoders fail in eval mode.
        models["quantize_dynamic"] = torch.ao.quantization.quantize_dynamic(dense)
    calls = {name: partial(model[0], *inputs) for name, model in models.items()}
    reference, columns = first_tensor(layer(*inputs)), []
    for name, timing in race(calls, args.rounds).items():
        error = (first_tensor(calls[name]()) - reference).norm() / reference.norm()
        columns.append(f"{name} {timing.best * 1e3:.3g} ms" + (f" ({error:.1%})" if error else ""))
    print(f"{label}: {', '.join(columns)}", flush=True)


def main(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    parser.add_argument("suites", nargs="+", choices=SUITES)
    parser.add_argument("--format", default="R8")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args(arguments)
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    with torch.no_grad():
        for suite in args.suites:
            for case in SUITES[suite]():
                compare(*case, args)
