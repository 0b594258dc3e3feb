"""Serve a GGUF model through transformers' OpenAI-compatible server."""

import argparse
import socket
from concurrent.futures import ThreadPoolExecutor

from . import flags
from . import prompt as prompts


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (127.0.0.1)")
    parser.add_argument("--port", type=int, default=8000, help="0 takes a free one (8000)")
    prompts.add_arguments(parser, has_system=False)
    flags.add_arguments(parser, keeps_prefixes=True)


def run(args: argparse.Namespace) -> None:
    try:
        from . import serving
    except ImportError as error:
        raise ImportError(f"install torch-cpuops with its `serve` extra ({error})") from error

    file = flags.open_file(args)
    tokenizer = file.tokenizer()
    options = prompts.template_options(args, tokenizer)
    settings = flags.sampling(file, args)
    settings |= {"max_new_tokens": args.max_new_tokens, "seed": args.seed}
    with _listen(args.host, args.port) as listener:
        # OpenMP keeps a team for each thread that has computed, and stops spinning when they
        # outnumber the cores. The load's team ends with this thread.
        with ThreadPoolExecutor(1) as loading:
            model, prefixes = loading.submit(flags.load, file, args).result()
        del file  # and its metadata, a copy of the vocabulary
        manager = serving.manage(args.model, model, prefixes, tokenizer)
        serving.serve(manager, listener, settings, options)


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    if not host:  # which the system would take for every address
        raise ValueError("--host is empty; 0.0.0.0 listens on every address")
    try:
        listener = socket.create_server((host, port), family=family)
    except (OSError, TypeError) as error:  # TypeError: a name that cannot be encoded
        cause = str(error).partition(" (while")[0]
        raise OSError(f"cannot listen on {host}, port {port}: {cause}") from None
    # Connections inherit this. Without it a token can wait for the last one's acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
