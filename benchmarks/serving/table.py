"""`torch-cpuops serve` over HTTP, with its clients on the same cores. Figures are tokens a second.

    pip install gguf llama-cpp-python==0.3.38
    python -m benchmarks serving [eight] [one] [pause] [drafts] [json] [crowd]

It downloads SmolLM2, and quantizes it with llama.cpp.
"""

import argparse
import tempfile
from contextlib import ExitStack
from pathlib import Path

from ..gguf.files import file_of
from ..measuring.report import print_header, print_row
from .work import WORK, Setup

MODELS = {"SmolLM2-135M": "Q8_0", "SmolLM2-1.7B": "Q4_K_M"}


def main(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    parser.add_argument("work", nargs="*", help=f"of {', '.join(WORK)}; all by default")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=[*MODELS])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--requests", type=int, default=10_000, help="of the crowd")
    parser.add_argument("--long-prompt", type=int, default=4000, help="tokens, for the pause")
    parser.add_argument("--folder", type=Path, help="keep the files here for the next run")
    args = parser.parse_args(arguments)
    if unknown := set(args.work) - set(WORK):
        parser.error(f"there is no work named {min(unknown)}")
    with tempfile.TemporaryDirectory() as scratch:
        for model in args.models:
            path = file_of(Path(args.folder or scratch), model, MODELS[model])
            print_header(f"{model} {MODELS[model]}", "this", "the other", "ratio")
            with ExitStack() as servers:
                setup = Setup(path, args.rounds, args.requests, args.long_prompt, servers)
                for name in args.work or WORK:
                    for row in WORK[name](setup):
                        print_row(*row)
