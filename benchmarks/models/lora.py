"""LoRA through peft on a packed model, beside the same on the stock float32 one.

torch-cpuops convert HuggingFaceTB/SmolLM2-1.7B-Instruct model.gguf --format Q4_0
python -m benchmarks lora HuggingFaceTB/SmolLM2-1.7B-Instruct model.gguf

Each has a process of its own, and they take steps in turn. A step is the forward pass, the backward
pass and an AdamW update. Memory is the whole process's at its highest, after loading.
"""

import argparse
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pydoc_data.topics import topics
from typing import Any

import peft
import torch
import transformers

import torch_cpuops as cpuops
from torch_cpuops.commands.timing import race

from ..measuring.memory import peak_growth, peak_resident

_step: Callable[[], float]  # of this process's contender


def prepare(contender: str, args: argparse.Namespace) -> None:
    global _step
    model: Any
    if contender == "packed":
        model = cpuops.load_gguf(args.file, packed=True)
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(args.name, dtype=torch.float32)
    if args.checkpointing:
        model.activation_checkpointing_enable()
    torch.manual_seed(0)
    config = peft.LoraConfig(r=args.rank, target_modules="all-linear")
    model = peft.get_peft_model(model, config).train()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-4)
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(args.name)
    text = topics["specialnames"]
    batch = tokenizer(text, return_tensors="pt", truncation=True, max_length=args.tokens).input_ids

    def step(tokens: torch.Tensor = batch) -> float:
        loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return float(loss.detach())

    peak_growth(lambda: step(batch[:, :2]))  # allocates the optimizer's state
    _step = step


def take_step() -> tuple[float, int]:
    return _step(), peak_resident()


def main(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    parser.add_argument("name", help="the model on the Hugging Face Hub, or a folder")
    parser.add_argument("file", help="the same model as a GGUF file")
    parser.add_argument("--tokens", type=int, choices=[64, 128, 256, 512, 1024, 2048], default=256)
    parser.add_argument("--rank", type=int, default=8)
    parser.add_argument("--checkpointing", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args(arguments)
    print(f"{cpuops.isa()}, {torch.get_num_threads()} threads, peft {peft.__version__}, {args}")

    spawn = multiprocessing.get_context("spawn")
    workers = {name: ProcessPoolExecutor(1, spawn) for name in ("float32", "packed")}
    steps: dict[str, list[tuple[float, int]]] = {name: [] for name in workers}

    def step_of(name: str) -> None:
        steps[name].append(workers[name].submit(take_step).result())

    for name, worker in workers.items():
        worker.submit(prepare, name, args).result()
    for name, time in race({name: partial(step_of, name) for name in workers}, args.rounds).items():
        (first, _), *_, (last, peak) = steps[name]
        print(
            f"{name:8} {args.tokens / time.median:6.1f} tokens/s ±{time.spread / 2:.0%} "
            f"{peak / 1e9:6.2f} GB   loss {first:.3f} to {last:.3f}"
        )
