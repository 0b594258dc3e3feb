"""Serve a language model, or an embedding one, through OpenAI's API."""

import argparse
import ipaddress
import os
import re
import socket
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

import torch

from .._core.text import one_line, quoted
from ..transformers import embed
from . import flags
from . import prompt as prompts
from .source import Source

_Loaded = TypeVar("_Loaded")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (127.0.0.1)")
    parser.add_argument("--port", type=int, default=8000, help="0 takes a free one (8000)")
    parser.add_argument(
        "--api-key",
        action="append",
        default=[],
        metavar="KEY",
        help="a key that clients must send; may be repeated (CPUOPS_API_KEY)",
    )
    parser.add_argument(
        "--allow-host",
        action="append",
        default=[],
        type=_host_name,
        metavar="NAME",
        help="another name that a request's Host or Origin may have; may be repeated",
    )
    prompts.add_arguments(parser, has_system=False)
    flags.add_arguments(parser, keeps_prefixes=True)
    flags.add_limits(parser)
    parser.add_argument(
        "--queue", type=int, default=256, metavar="N", help="the most answers that wait (256)"
    )


def _host_name(name: str) -> str:
    if not re.fullmatch(r"[\w.-]+|\[?([\da-fA-F.]*:){2,}[\da-fA-F.]*\]?", name, re.ASCII):
        expected = "a name or an address, with no scheme, port or wildcard"
        raise argparse.ArgumentTypeError(f"expected {expected}, got {quoted(name)}")
    return name


def run(args: argparse.Namespace) -> None:
    try:
        from ..serving import serve
    except ImportError as error:
        raise ImportError(f"install torch-cpuops with its `serve` extra ({error})") from error

    keys = _keys(args)
    flags.apply(args)
    with _listen(args.host, args.port, bool(keys)) as listener:
        source = Source(args)
        app = _embedding_app(source, args) if source.embeds else _text_app(source, args)
        host, port = listener.getsockname()[:2]
        address = f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"
        line = f"serving {args.model} at {address} on {torch.get_num_threads()} threads"
        print(one_line(line, limit=None), file=sys.stderr)
        serve(app, listener, [args.host, *args.allow_host], keys)


def _text_app(source: Source, args: argparse.Namespace) -> Any:
    from ..serving import Prompter, TextModel, text_app

    context, tokenizer = source.text.context_length, source.tokenizer()
    prompter = Prompter(tokenizer, context, prompts.template_options(args, tokenizer))
    model, engine = _on_own_thread(lambda: flags.load(source, args))
    settings = flags.sampling(source, args), args.max_new_tokens, args.seed
    served = TextModel(
        args.model, prompter, engine, model.generation_config.eos_token_id, *settings
    )
    return text_app(served, args.parallel + args.queue)


def _embedding_app(source: Source, args: argparse.Namespace) -> Any:
    from ..serving import Embedder, embedding_app

    if (file := source.file) and file.pooling_mode is None:
        raise ValueError(f"{source.name} has no `pooling_type`, so it gives no vector for a text")
    model = _on_own_thread(lambda: source.load(args.activations))
    if file is None:
        embedder = Embedder.of_sentence_transformer(args.model, model)
    else:
        encode = partial(embed, model, tokenizer := file.tokenizer())
        embedder = Embedder(args.model, encode, tokenizer, file.context_length)
    return embedding_app(embedder, args.parallel + args.queue)


def _on_own_thread(load: Callable[[], _Loaded]) -> _Loaded:
    """OpenMP keeps a team for each thread that has computed, and stops spinning when they
    outnumber the cores. The load's team ends with this thread."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(load).result()


def _keys(args: argparse.Namespace) -> list[str]:
    source, keys = "--api-key", args.api_key
    if not keys and "CPUOPS_API_KEY" in os.environ:
        source, keys = "CPUOPS_API_KEY", [os.environ["CPUOPS_API_KEY"]]
    if not all(re.fullmatch("[!-~]+", key) for key in keys):
        raise ValueError(f"{source} must be printable ASCII without spaces, and not empty")
    return keys


def _listen(host: str, port: int, has_key: bool) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    if not host:  # which the system would take for every address
        raise ValueError("--host is empty; 0.0.0.0 listens on every address")
    try:
        address = socket.getaddrinfo(host, port, family, socket.SOCK_STREAM)[0][4]
        if not (has_key or ipaddress.ip_address(address[0]).is_loopback):
            raise ValueError(
                f"other machines can reach {host}, so it needs --api-key or CPUOPS_API_KEY"
            )
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:  # UnicodeError: a name that cannot be encoded
        cause = str(error).partition(" (while")[0]
        raise OSError(f"cannot listen on {host}, port {port}: {cause}") from None
    # Connections inherit this. Without it a token can wait for the last one's acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
