"""List the metadata and tensors of a GGUF file."""

import argparse

from ..gguf import list_file
from .terminal import show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE.gguf")
    parser.add_argument("--full", action="store_true", help="do not shorten strings and arrays")


def run(args: argparse.Namespace) -> None:
    show("\n".join(list_file(args.file, full=args.full)) + "\n")
