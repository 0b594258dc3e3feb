"""List the metadata and tensors of a GGUF file."""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE.gguf")
    parser.add_argument("--full", action="store_true", help="do not shorten strings and arrays")


def run(args: argparse.Namespace) -> None:
    from ..gguf.hub import resolve
    from ..gguf.listing import list_contents
    from ..gguf.reader import open_gguf
    from ..gguf.text import show

    with open_gguf(resolve(args.file)) as stream:
        lines = list_contents(stream, full=args.full)
    show("\n".join(lines) + "\n")
