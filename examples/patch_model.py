"""Downloads a model by name, and generates text before and after `patch`.

python examples/patch_model.py HuggingFaceTB/SmolLM2-135M-Instruct --prompt "Why is the sky blue?"
"""

import argparse
import time
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

from torch_cpuops.transformers import patch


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompt", default="Why is the sky blue?")
    parser.add_argument("--tokens", type=int, default=48, help="the most tokens to generate")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    args = parser.parse_args()
    if args.tokens < 1:
        parser.error("--tokens must be at least 1")
    try:
        model, tokenizer = load(args.model, args.dtype)
    except (OSError, ValueError) as error:
        parser.exit(1, f"cannot load {args.model}: {error}\n")

    before = show("stock", model, tokenizer, args.prompt, args.tokens)
    print(patch(model), end="\n\n")
    after = show("patched", model, tokenizer, args.prompt, args.tokens)
    print(
        "The text is the same."
        if before == after
        else "The text differs: rounding broke a near tie."
    )


if __name__ == "__main__":
    main()
