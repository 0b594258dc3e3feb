"""Stream a ternary GGUF model's answer to a prompt."""

import argparse
import itertools
import sys
import time
from collections.abc import Iterator
from typing import Any

_RANGES = {
    "max_new_tokens": (1, 1 << 31),
    "temperature": (0, 100),
    "top_k": (0, 1 << 31),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 100),
    "seed": (0, (1 << 63) - 1),
    "threads": (1, 1024),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def option(*flags: str, default: float, help: str) -> None:
        parser.add_argument(
            *flags, type=type(default), default=default, metavar="N", help=f"{help} ({default})"
        )

    parser.add_argument("model", help="a GGUF file, or repo_id:filename on the Hugging Face Hub")
    parser.add_argument("-p", "--prompt", required=True, metavar="TEXT")
    parser.add_argument("--system", metavar="TEXT", help="a system message")
    parser.add_argument("--no-thinking", action="store_true", help="ask for no reasoning block")
    parser.add_argument("--raw", action="store_true", help="continue the prompt; no chat template")
    option("-n", "--max-new-tokens", default=1024, help="the longest answer")
    option("--temperature", default=0.7, help="0 is greedy")
    option("--top-k", default=20, help="sample among this many tokens; 0 is all")
    option("--top-p", default=0.95, help="sample within this much probability")
    option("--min-p", default=0.0, help="drop tokens under this share of the likeliest")
    option("--repetition-penalty", default=1.0, help="over 1 discourages tokens already seen")
    parser.add_argument("--seed", type=int, metavar="N", help="makes sampling repeatable")
    parser.add_argument("-t", "--threads", type=int, metavar="N", help="(PyTorch's default)")
    parser.add_argument(
        "--activations", choices=("int8", "float"), default="int8", help="(int8, the faster)"
    )


def run(args: argparse.Namespace) -> None:
    _check_ranges(args)

    import torch

    from ..gguf import load_gguf, load_gguf_tokenizer
    from ..gguf.decoding import Sampling, stream_tokens
    from ..gguf.description import describe
    from ..gguf.hub import resolve
    from ..gguf.reader import open_gguf

    if args.threads:
        torch.set_num_threads(args.threads)
    path = resolve(args.model)
    with open_gguf(path) as stream:
        describe(stream)  # says what a file is if it is no language model, as its tokenizer cannot
    tokenizer = load_gguf_tokenizer(path)
    prompt = _encode_prompt(tokenizer, args)
    model = load_gguf(path, activations=args.activations, progress=True)
    from ..gguf.stepper import prepare_step  # It needs transformers, which loading has checked.

    context = model.config.max_position_embeddings
    if len(prompt) >= context:
        raise ValueError(f"the prompt has {len(prompt)} tokens; the model's context is {context}")

    sampling = Sampling(
        args.repetition_penalty, args.temperature, args.top_k, args.top_p, args.min_p
    )
    generator = torch.Generator()
    generator.manual_seed(generator.seed() if args.seed is None else args.seed)
    tokens = stream_tokens(model, prompt, sampling, generator, step=prepare_step(model))
    length = min(args.max_new_tokens, context - len(prompt))
    end_tokens = model.generation_config.eos_token_id
    times = _print_answer(itertools.islice(tokens, length), tokenizer, end_tokens)
    print(_speeds(len(prompt), times), file=sys.stderr)


def _check_ranges(args: argparse.Namespace) -> None:
    for name, (low, high) in _RANGES.items():
        value = getattr(args, name)
        if value is not None and not low <= value <= high:
            raise ValueError(f"--{name.replace('_', '-')} is {value}; expected {low} to {high}")


def _encode_prompt(tokenizer: Any, args: argparse.Namespace) -> list[int]:
    chat = bool(tokenizer.chat_template) and not args.raw
    if not chat and (args.system is not None or args.no_thinking):
        reason = "--raw turns it off" if args.raw else "this file has none"
        raise ValueError(f"--system and --no-thinking need a chat template, and {reason}")
    text = _apply_template(tokenizer, args) if chat else args.prompt
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError("the prompt is not valid UTF-8") from None
    prompt = tokenizer.encode(text, add_special_tokens=not chat)
    if not prompt:
        raise ValueError("the prompt is empty")
    return prompt


def _apply_template(tokenizer: Any, args: argparse.Namespace) -> str:
    from ..gguf.text import one_line

    messages = [{"role": "user", "content": args.prompt}]
    if args.system is not None:
        messages.insert(0, {"role": "system", "content": args.system})
    options = {"enable_thinking": False} if args.no_thinking else {}
    try:
        return tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True, **options
        )
    except Exception as error:  # A template is a program from the file: it can raise anything.
        raise ValueError(
            f"key 'tokenizer.chat_template' failed (--raw skips it): {one_line(str(error))}"
        ) from error


def _print_answer(tokens: Iterator[int], tokenizer: Any, end_tokens: list[int]) -> list[float]:
    """Returns the time at the start and at each token. Ctrl-C ends the answer early."""
    from tokenizers.decoders import DecodeStream

    from ..gguf.text import show

    decoder = DecodeStream(skip_special_tokens=True)
    times = [time.perf_counter()]
    try:
        for token in tokens:
            times.append(time.perf_counter())
            if token in end_tokens:
                break
            show(decoder.step(tokenizer.backend_tokenizer, token) or "")
    except KeyboardInterrupt:
        if len(times) == 1:
            raise
    show("\n")
    return times


def _speeds(prompt_length: int, times: list[float]) -> str:
    start, first, last, steps = times[0], times[1], times[-1], len(times) - 2
    prefill = f"prefill: {prompt_length} tokens, {prompt_length / (first - start):.1f} tokens/s"
    rate = f", {steps / (last - first):.1f} tokens/s" if steps else ""
    return f"{prefill}; decode: {steps} tokens{rate}"
