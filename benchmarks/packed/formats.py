"""`packed_linear` beside ONNX Runtime and PyTorch, and each format beside the machine's limits."""

from collections.abc import Iterator
from functools import partial
from itertools import cycle

import torch

import torch_cpuops as cpuops
from tests.blocks import random_blocks
from torch_cpuops import packed
from torch_cpuops.commands.timing import check_agreement, race

from ..measuring import limits, peers
from ..measuring.report import Row, Share, speedup

SHAPES = ((6144, 2048), (4096, 14336))


def beside_peers() -> Iterator[Row]:
    for format in ("Q4_0", "Q8_0"):
        for outputs, inputs in SHAPES:
            blocks = random_blocks(format, outputs, inputs)
            matrix, onnx = packed.pack(blocks, format), peers.matmul_nbits(blocks, format)
            int4 = peers.torch_int4(blocks) if format == "Q4_0" else None
            for rows in (1, 2, 4, 8, 16, 64, 512):
                x = torch.randn(rows, inputs)
                ours = partial(cpuops.packed_linear, x, matrix)
                others = {peers.NAME: partial(onnx, x.numpy())}
                if int4:
                    others["PyTorch int4"] = partial(int4, x.bfloat16())
                for name, other in others.items():
                    check_agreement(name, torch.as_tensor(other()), ours(), 0.02)
                times = race({"cpuops": ours, **others})
                yield {
                    "format": format,
                    "shape": f"{outputs} × {inputs}",
                    "rows": rows,
                    **dict.fromkeys(["cpuops", peers.NAME, "PyTorch int4"]) | times,
                    "speed-up": speedup(*times.values()),
                }


def each_format() -> Iterator[Row]:
    """One row, with more weights in rotation than any cache holds, and then 256 rows."""
    (outputs, inputs), read, peak = SHAPES[1], limits.read(), limits.int8()
    one, many = torch.randn(1, inputs), torch.randn(256, inputs)
    for format in packed.FORMATS[1:]:
        matrix = packed.pack(random_blocks(format, outputs, inputs), format)
        size = matrix.data.nbytes
        blocks = packed.unpack(matrix)
        copies = cycle([packed.pack(blocks, format) for _ in range(limits.BEYOND_CACHE // size)])
        contenders = {
            "1 row": lambda copies=copies: cpuops.packed_linear(one, next(copies)),
            "read": read.run,
            "256 rows": partial(cpuops.packed_linear, many, matrix),
            "peak": peak.run,
        }
        times = race(contenders, rounds=7)
        bandwidth, rate = read.work / times["read"].median, peak.work / times["peak"].median
        yield {
            "format": format,
            "1 row": times["1 row"],
            "of read bandwidth": Share(size / times["1 row"].median / bandwidth),
            "256 rows": times["256 rows"],
            "of int8 peak": Share(2 * many.numel() * outputs / times["256 rows"].median / rate),
        }
