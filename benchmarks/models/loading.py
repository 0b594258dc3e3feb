"""The peak private memory of packing a model as it loads, and of `quantize` after loading.

Private memory is Linux's RssAnon, which leaves out the pages of mapped files. Each case has a
process of its own, which is read every millisecond.
"""

import argparse
import multiprocessing
import re
from pathlib import Path
from typing import Any

from transformers import AutoModelForCausalLM

import torch_cpuops as cpuops
from torch_cpuops.transformers import CpuOpsConfig


def _private_bytes(process: int | str | None) -> int:
    status = Path(f"/proc/{process}/status").read_text()
    return 1024 * int(re.findall(r"RssAnon:\s+(\d+)", status)[0])


def _load(name: str, format: str, dtype: str, as_read: bool, pipe: Any) -> None:
    before = _private_bytes("self")
    config = CpuOpsConfig(format) if as_read else None
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, quantization_config=config)
    if not as_read:
        cpuops.quantize(model, format)
    pipe.send((before, model.get_memory_footprint()))
    pipe.recv()


def _measure(*case: Any) -> tuple[int, int, int]:
    """The bytes before loading, at the peak, and of the packed model."""
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(target=_load, args=(*case, theirs))
    process.start()
    theirs.close()
    peak = 0
    while not ours.poll(0.001):
        peak = max(peak, _private_bytes(process.pid))
    before, packed = ours.recv()
    ours.send(None)
    process.join()
    return before, peak, packed


def main(parser: argparse.ArgumentParser, arguments: list[str]) -> None:
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--formats", nargs="+", default=["R8", "Q4_K_M", "Q4_0"])
    parser.add_argument("--dtype", default="float32")
    args = parser.parse_args(arguments)
    print("| format | packed | model, MB | loading adds, MB | the whole process, MB |")
    print("|---|---|--:|--:|--:|")
    for format, as_read in (*((each, True) for each in args.formats), (args.formats[-1], False)):
        before, peak, packed = _measure(args.model, format, args.dtype, as_read)
        way = "as it is read" if as_read else "by `quantize`, afterwards"
        sizes = (f"{size / 1e6:,.0f} ({size / packed:.2f}×)" for size in (peak - before, peak))
        print(f"| {format} | {way} | {packed / 1e6:,.0f} | {' | '.join(sizes)} |", flush=True)
