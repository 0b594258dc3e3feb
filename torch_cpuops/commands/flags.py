"""The flags that `generate`, `chat` and `serve` share, and the model that they ask for."""

import argparse
import os
from typing import Any

import torch

from ..gguf import available_bytes
from ..runtime import Engine, Sampling
from ..transformers import PrefixCache, engine_on
from . import source as sources
from .source import Source
from .threads import set_threads

RANGES = {
    **Sampling.RANGES,
    "max_new_tokens": (1, 1 << 31),
    "seed": (0, (1 << 63) - 1),
    "threads": (1, 1024),
    "prefix_cache": (0, 1 << 30),
    "cache_memory": (1, 1 << 30),
    "parallel": (1, 1024),
    "queue": (0, 1 << 20),
    "port": (0, 65535),
}
# Each one's default where the model has none, and its meaning.
_SAMPLING = {
    "temperature": (0.7, "0 is greedy"),
    "top_k": (20, "sample among this many tokens; 0 is all"),
    "top_p": (0.95, "sample within this much probability"),
    "min_p": (0.0, "drop tokens under this share of the likeliest"),
    "repetition_penalty": (1.0, "over 1 discourages tokens already seen"),
    "presence_penalty": (0.0, "taken from the logits of tokens already in the answer"),
}


def add_arguments(parser: argparse.ArgumentParser, *, keeps_prefixes: bool) -> None:
    sources.add_arguments(parser, sources.FORMATS, default="R8 for a dense folder")
    parser.add_argument(
        "-n",
        "--max-new-tokens",
        type=int,
        default=1024,
        metavar="N",
        help="the longest answer (1024)",
    )
    for name, (default, meaning) in _SAMPLING.items():
        source = f"the model's, or {default}" if name != "presence_penalty" else default
        parser.add_argument(
            _flag(name), type=type(default), metavar="N", help=f"{meaning} ({source})"
        )
    parser.add_argument("--seed", type=int, metavar="N", help="makes sampling repeatable")
    parser.add_argument(
        "-t", "--threads", type=int, metavar="N", help="(PyTorch's, within the CPU quota)"
    )
    parser.add_argument(
        "--activations", choices=("int8", "float"), default="int8", help="(int8, the faster)"
    )
    parser.add_argument(
        "--cache-dtype",
        choices=("float32", "float16", "bfloat16"),
        default="float32",
        help="the attention cache's type (float32)",
    )
    if keeps_prefixes:
        parser.add_argument(
            "--prefix-cache",
            type=int,
            default=2048,
            metavar="MIB",
            help="the memory for earlier turns, so that they are not computed again (2048)",
        )
    else:
        parser.set_defaults(prefix_cache=0)
    parser.add_argument(
        "--no-drafts",
        dest="drafts",
        action="store_false",
        help="guess no tokens from the text so far; the answer is the same",
    )


def add_limits(parser: argparse.ArgumentParser) -> None:
    """For a command that answers several requests at a time."""
    parser.add_argument(
        "--cache-memory",
        type=int,
        metavar="MIB",
        help="for running answers and earlier turns together (half of what the model leaves)",
    )
    parser.add_argument(
        "--parallel", type=int, default=32, metavar="N", help="the most answers at a time (32)"
    )


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def apply(args: argparse.Namespace) -> None:
    """Checks the flags, and sets the threads."""
    for name, (low, high) in RANGES.items():
        value = getattr(args, name, None)
        if value is not None and not low <= value <= high:
            raise ValueError(f"{_flag(name)} is {value}; expected {low} to {high}")
    set_threads(args.threads)
    # One prompt at a time gains nothing from the tokenizer's own pool of threads.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")


def load(source: Source, args: argparse.Namespace) -> tuple[Any, Engine]:
    model = source.load(args.activations)
    dtype = getattr(torch, args.cache_dtype)
    options = {"drafts": args.drafts}
    if "parallel" in args:
        most = args.cache_memory << 20 if args.cache_memory else min(available_bytes() / 2, 1 << 50)
        options |= {"max_bytes": int(most), "most_running": args.parallel}
    return model, engine_on(PrefixCache(model, args.prefix_cache << 20, dtype=dtype), **options)


def sampling(source: Source, args: argparse.Namespace) -> dict[str, Any]:
    """Each field of `Sampling`, from its flag, or else the model's, or else the default."""
    defaults = {name: default for name, (default, _) in _SAMPLING.items()}
    given = {name: value for name in _SAMPLING if (value := getattr(args, name)) is not None}
    return defaults | source.text.sampling | given
