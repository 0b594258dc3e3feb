"""Parses the command line, runs a subcommand and reports its errors."""

import argparse
import os
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

from .._core.text import one_line
from . import bench, chat, convert, generate, info, inspect, serve


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {_one_line(message)}\n")


def _one_line(message: str) -> str:
    return one_line(" ".join(message.split()), limit=None)


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    print(f"torch-cpuops: warning: {_one_line(str(message))}", file=sys.stderr)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="torch-cpuops", description="Fast CPU kernels for PyTorch.")
    subcommands = parser.add_subparsers(dest="command", required=True)
    for module in (bench, chat, convert, generate, info, inspect, serve):
        name = module.__name__.rpartition(".")[2]
        summary = (module.__doc__ or "").partition("\n")[0]
        subcommand = subcommands.add_parser(name, help=summary, description=summary)
        module.add_arguments(subcommand)
        subcommand.set_defaults(run=module.run)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    if sys.stdout is None:  # It was closed, so nobody could read the result.
        return 141
    if sys.stderr is None:
        sys.stderr = open(os.devnull, "w")  # noqa: SIM115
    try:
        try:
            args = _parser().parse_args(arguments)
            with warnings.catch_warnings():
                warnings.showwarning = _show_warning
                args.run(args)
        finally:
            sys.stdout.flush()
    except BrokenPipeError:
        # The reader, `head` perhaps, has had enough. Python would complain again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
    except (ValueError, OSError, ImportError, RuntimeError) as error:
        print(f"torch-cpuops: {_one_line(str(error))}", file=sys.stderr)
        return 1
    return 0
