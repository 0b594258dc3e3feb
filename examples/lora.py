"""Tunes SmolLM2-135M in 4 bits with peft's LoRA, merges, and shows the loss on unseen text.

python examples/lora.py --text my_notes.txt --save my_adapter
"""

import argparse
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import peft
import torch
from answering import load
from transformers import Trainer, TrainingArguments

import torch_cpuops as cpuops

LENGTH = 128  # tokens in a sample


def language_reference() -> str:
    """Python's own, which repeats some paragraphs: those would leak into the held-out text."""
    return "\n\n".join(dict.fromkeys("\n\n".join(topics.values()).split("\n\n")))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, help="by default, Python's language reference")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--held-out", type=int, default=16, help="samples, from the text's end")
    parser.add_argument("--save", type=Path, help="a folder for the adapter")
    args = parser.parse_args()
    if min(args.steps, args.held_out) < 1:
        parser.error("--steps and --held-out must be at least 1")
    try:
        text = args.text.read_text(encoding="utf-8") if args.text else language_reference()
        model, tokenizer = load(args.model, "float32")
    except (OSError, ValueError) as error:
        parser.exit(1, f"cannot load: {error}\n")
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
    if len(tokens) < (needed := (args.held_out + 1) * LENGTH):
        parser.error(f"the text has {len(tokens)} tokens, and {needed} are needed")
    samples: Any = [{"input_ids": row, "labels": row} for row in tokens.unfold(0, LENGTH, LENGTH)]

    cpuops.quantize(model, "Q4_0")
    torch.manual_seed(0)
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, target_modules="all-linear")
    model = peft.get_peft_model(model, config)
    trained, total = model.num_parameters(only_trainable=True), model.num_parameters()
    print(f"training {trained:,} of {total:,} parameters")

    with tempfile.TemporaryDirectory() as scratch:
        settings = TrainingArguments(
            scratch,
            max_steps=args.steps,
            learning_rate=1e-3,
            per_device_train_batch_size=1,
            activation_checkpointing=True,
            save_strategy="no",
            use_cpu=True,
        )
        seen, held_out = samples[: -args.held_out], samples[-args.held_out :]
        trainer = Trainer(model, settings, train_dataset=seen, eval_dataset=held_out)
        before = trainer.evaluate()["eval_loss"]
        trainer.train()
        after = trainer.evaluate()["eval_loss"]
        if args.save:
            model.save_pretrained(args.save)
        merged = Trainer(model.merge_and_unload(), settings).evaluate(held_out)["eval_loss"]
    print(f"held-out loss: {before:.3f} before, {after:.3f} after, {merged:.3f} merged")


if __name__ == "__main__":
    main()
