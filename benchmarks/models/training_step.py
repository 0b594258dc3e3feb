"""One training step of a model with Qwen3.5-0.8B's layer sizes, stock and patched.

python -m benchmarks training

A step is the forward pass, the backward pass and a fused AdamW update of every weight. On a CPU
without bfloat16 instructions the stock step takes minutes: `--contenders` can leave it out.
"""

import argparse
from collections.abc import Callable
from typing import Any

import torch
import transformers

from torch_cpuops.commands.timing import race
from torch_cpuops.transformers import patch

from .patched import VOCABULARY, build, print_setup

CONTENDERS = {
    "stock": "transformers as it is",
    "linears": "only nn.Linear patched, which matters on CPUs without half-precision products",
    "patched": "the whole model patched",
}


def prepare(contender: str, layers: int, dtype: torch.dtype) -> Any:
    model = build("qwen3_5_text", layers, dtype).train()
    if contender == "patched":
        patch(model)
    if contender == "linears":
        for module in model.modules():
            if isinstance(module, torch.nn.Linear):
                patch(module)
    return model


def trainer(model: Any, batch: torch.Tensor) -> Callable[[], float]:
    """A function that takes one step and returns its loss."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

    def step(tokens: torch.Tensor = batch) -> float:
        loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return float(loss.detach())

    step(batch[:, :2])  # allocates the optimizer's state
    return step


def main(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    meanings = "; ".join(f"{name}: {meaning}" for name, meaning in CONTENDERS.items())
    parser.add_argument(
        "--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS), help=meanings
    )
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="bfloat16")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--repeats", type=int, default=2, help="the best of these is shown")
    args = parser.parse_args(arguments)
    transformers.logging.set_verbosity_error()
    print_setup(args)

    batch = torch.randint(
        3, VOCABULARY, (1, args.tokens), generator=torch.Generator().manual_seed(0)
    )
    dtype = getattr(torch, args.dtype)
    steps = {name: trainer(prepare(name, args.layers, dtype), batch) for name in args.contenders}
    losses = {name: step() for name, step in steps.items()}
    times = race(steps, args.repeats)
    for name, time in times.items():
        speedup = times[args.contenders[0]].best / time.best
        print(f"{name:8} {time.best:8.2f} s {speedup:7.2f}x   loss {losses[name]:.4f}")
