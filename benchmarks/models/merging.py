"""How much of a LoRA fine-tune's gain on unseen text stays after each way of merging it.

python -m benchmarks merging --format Q4_0 --steps 40
"""

import argparse
import copy
from pydoc_data.topics import topics
from typing import Any

import peft
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import torch_cpuops as cpuops

LENGTH, HELD_OUT = 128, 32  # tokens in a sample, and samples


@torch.no_grad()
def loss(model: Any, samples: Tensor) -> float:
    return torch.stack([model(input_ids=x, labels=x).loss for x in samples.split(4)]).mean().item()


def main(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--format", default="Q4_0")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--learning-rate", type=float, default=1e-3)
    args = parser.parse_args(arguments)
    text = "\n\n".join(dict.fromkeys("\n\n".join(topics.values()).split("\n\n")))
    tokens = AutoTokenizer.from_pretrained(args.model)(text, verbose=False).input_ids
    samples = torch.tensor(tokens).unfold(0, LENGTH, LENGTH)
    seen, unseen = samples[:-HELD_OUT], samples[-HELD_OUT:]
    model: Any = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    cpuops.quantize(model, args.format)
    before = loss(model, unseen)

    torch.manual_seed(0)
    model = peft.get_peft_model(model, peft.LoraConfig(lora_alpha=16, target_modules="all-linear"))
    optimizer = torch.optim.AdamW(model.parameters(), args.learning_rate)
    for x in seen[torch.randperm(len(seen))[: args.steps], None]:
        model(input_ids=x, labels=x).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    tuned = loss(model, unseen)
    print(f"before: {before:.4f}\nwith the adapter: {tuned:.4f}")

    dense = copy.deepcopy(model)
    cpuops.transformers.dequantize(dense)
    dense = dense.merge_and_unload()
    cpuops.quantize(dense, args.format)
    for name, merged in {"merged": model.merge_and_unload(), "merged dense": dense}.items():
        after = loss(merged, unseen)
        share, size = (before - after) / (before - tuned), merged.get_memory_footprint() / 1e6
        print(f"{name}: {after:.4f}, {share:.0%} of the gain, in {size:.0f} MB")
