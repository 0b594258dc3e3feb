"""Calls every raw op 100,000 times, and fails if the resident memory grows.

A measurement, so pytest does not collect it. Run `python -m tests.misuse.flat_memory` on Linux.
"""

import os
import sys
from contextlib import suppress
from pathlib import Path

import torch

from tests.samples import valid_call
from tests.samples.draw import Draw
from tests.samples.raw import OP_NAMES, ops, schema_of

CALLS = 100_000
WARM_UP = 1_000
LIMIT = 1 << 20  # leaking malloc's smallest block, 32 bytes, on each call would give 3 MB


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def smallest_call(name):
    def size(arguments):
        sizes = [value.numel() for value in arguments.values() if torch.is_tensor(value)]
        return sum(sizes) if all(sizes) else sys.maxsize

    return min((valid_call(name, Draw(seed)) for seed in range(40)), key=size)


def workloads():
    for name in OP_NAMES:
        op, arguments = getattr(ops, name), smallest_call(name)
        values = [arguments[argument.name] for argument in schema_of(name).arguments]
        yield name, lambda op=op.default, values=values: op(*values)

    x, odd = torch.ones(2, 8, requires_grad=True), torch.ones(3)

    def refused():
        with suppress(ValueError):
            ops.silu_and_mul(odd)

    yield "with autograd", lambda: ops.silu_and_mul(x).sum().backward()
    yield "refused", refused


def growth(call):
    for _ in range(WARM_UP):
        call()
    before = resident_bytes()
    for _ in range(CALLS):
        call()
    return resident_bytes() - before


if __name__ == "__main__":
    worst = 0
    for name, call in workloads():
        grown = growth(call)
        worst = max(worst, grown)
        print(f"{name:<28}{grown / 1024:8.0f} KB", flush=True)
    sys.exit(f"Memory grew by {worst} bytes over {CALLS} calls" if worst > LIMIT else 0)
