"""Stream a GGUF model's answer to a prompt."""

import argparse
import itertools
import sys
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from .._core import interrupts
from ..gguf import ModelFile
from ..transformers import Sampling, prepare_step, stream_tokens
from . import prompt as prompts
from .terminal import show, text_stream

_RANGES = {
    **Sampling.RANGES,
    "max_new_tokens": (1, 1 << 31),
    "seed": (0, (1 << 63) - 1),
    "threads": (1, 1024),
}
# Each one's default where the file has none, and its meaning.
_SAMPLING = {
    "temperature": (0.7, "0 is greedy"),
    "top_k": (20, "sample among this many tokens; 0 is all"),
    "top_p": (0.95, "sample within this much probability"),
    "min_p": (0.0, "drop tokens under this share of the likeliest"),
    "repetition_penalty": (1.0, "over 1 discourages tokens already seen"),
    "presence_penalty": (0.0, "taken from the logits of tokens already in the answer"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", help="a GGUF file, or repo[@revision]:file on the Hugging Face Hub"
    )
    prompts.add_arguments(parser)
    parser.add_argument(
        "-n",
        "--max-new-tokens",
        type=int,
        default=1024,
        metavar="N",
        help="the longest answer (1024)",
    )
    for name, (default, meaning) in _SAMPLING.items():
        source = f"the file's, or {default}" if name != "presence_penalty" else default
        parser.add_argument(
            _flag(name), type=type(default), metavar="N", help=f"{meaning} ({source})"
        )
    parser.add_argument("--seed", type=int, metavar="N", help="makes sampling repeatable")
    parser.add_argument("-t", "--threads", type=int, metavar="N", help="(PyTorch's default)")
    parser.add_argument(
        "--activations", choices=("int8", "float"), default="int8", help="(int8, the faster)"
    )
    parser.add_argument(
        "--no-memory-check",
        dest="check_memory",
        action="store_false",
        help="load a model that needs more memory than is available",
    )
    # Abbreviations that release 0.1 took, and that newer flags would make ambiguous.
    add_hidden = partial(parser.add_argument, default=argparse.SUPPRESS, help=argparse.SUPPRESS)
    add_hidden("--p", "--pr", dest="prompt")
    add_hidden("--te", "--tem", "--temp", dest="temperature", type=float)
    add_hidden("--n", "--no", "--no-", dest="no_thinking", action="store_true")


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def run(args: argparse.Namespace) -> None:
    _check_ranges(args)
    if args.threads:
        torch.set_num_threads(args.threads)
    file = ModelFile(args.model)
    tokenizer, context = file.tokenizer(), file.context_length
    prompt, is_reasoning = prompts.encode(prompts.read(args), tokenizer, context, args)
    model = file.load(
        activations=args.activations, progress=True, packed=True, check_memory=args.check_memory
    )

    settings: dict[str, Any] = {name: default for name, (default, _) in _SAMPLING.items()}
    settings |= file.sampling
    settings |= {name: value for name in _SAMPLING if (value := getattr(args, name)) is not None}
    generator = torch.Generator()
    generator.manual_seed(generator.seed() if args.seed is None else args.seed)
    tokens = stream_tokens(model, prompt, Sampling(**settings), generator, step=prepare_step(model))
    length = min(args.max_new_tokens, context - len(prompt))
    end_tokens = model.generation_config.eos_token_id
    times, is_cut = _print_answer(tokens, length, tokenizer, end_tokens, is_reasoning)
    if is_cut:
        limit = (
            f"-n {length}" if length == args.max_new_tokens else f"the model's context of {context}"
        )
        print(f"the answer was cut off at the limit of tokens, {limit}", file=sys.stderr)
    print(_speeds(len(prompt), times), file=sys.stderr)


def _check_ranges(args: argparse.Namespace) -> None:
    for name, (low, high) in _RANGES.items():
        value = getattr(args, name)
        if value is not None and not low <= value <= high:
            raise ValueError(f"{_flag(name)} is {value}; expected {low} to {high}")


def _print_answer(
    tokens: Iterator[int], length: int, tokenizer: Any, end_tokens: list[int], is_reasoning: bool
) -> tuple[list[float], bool]:
    """Returns the time at the start and at each token, and whether `length` ended the answer.

    Ctrl-C ends it early.
    """
    text_of, is_cut = text_stream(tokenizer), False
    if is_reasoning:
        show("<think>\n")
    times = [time.perf_counter()]
    try:
        with interrupts.raising():
            for token in itertools.islice(tokens, length):
                times.append(time.perf_counter())
                if token in end_tokens:
                    break
                show(text_of(token))
            else:
                is_cut = True
    except KeyboardInterrupt:
        if len(times) == 1:
            raise
    show("\n")
    return times, is_cut


def _speeds(prompt_length: int, times: list[float]) -> str:
    start, first, last, steps = times[0], times[1], times[-1], len(times) - 2
    prefill = f"prefill: {prompt_length} tokens, {prompt_length / (first - start):.1f} tokens/s"
    rate = f", {steps / (last - first):.1f} tokens/s" if steps else ""
    return f"{prefill}; decode: {steps} tokens{rate}"
