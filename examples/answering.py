"""What the examples that download a model share: their flags, loading it and timing an answer."""

import argparse
import time
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompt", default="Why is the sky blue?")
    parser.add_argument("--tokens", type=_positive, default=48, help="the most tokens to generate")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def load(name: str, dtype: str) -> tuple[Any, Any]:
    encodes = AutoConfig.from_pretrained(name).is_encoder_decoder
    kind: Any = AutoModelForSeq2SeqLM if encodes else AutoModelForCausalLM
    return kind.from_pretrained(name, dtype=getattr(torch, dtype)), AutoTokenizer.from_pretrained(
        name
    )


def encode(tokenizer: Any, prompt: str) -> Any:
    if tokenizer.chat_template is None:
        return tokenizer(prompt, return_tensors="pt")
    chat = [{"role": "user", "content": prompt}]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")


def show(label: str, model: Any, tokenizer: Any, prompt: str, tokens: int) -> str:
    inputs = encode(tokenizer, prompt)
    model.generate(**inputs, max_new_tokens=2, do_sample=False)  # warms up
    start = time.perf_counter()
    output = model.generate(**inputs, max_new_tokens=tokens, do_sample=False)[0]
    seconds = time.perf_counter() - start
    new = output[1 if model.config.is_encoder_decoder else inputs["input_ids"].size(1) :]
    text: str = tokenizer.decode(new, skip_special_tokens=True)
    print(f"{label}: {len(new) / seconds:.1f} tokens/s\n{text}\n")
    return text
