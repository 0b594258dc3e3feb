"""The 2-bit product beside ONNX Runtime, and the steps that fuse the ternary MLP."""

from collections.abc import Iterator
from functools import partial
from itertools import cycle

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_cpuops as cpuops
from torch_cpuops import pq2
from torch_cpuops.commands import workloads
from torch_cpuops.commands.timing import check_agreement, race

from ..measuring import limits, peers
from ..measuring.report import Row, Share, speedup

SHAPES = ((17408, 5120), (5120, 17408), (6144, 2048), (2560, 9728))


def _beside_peer(outputs: int, inputs: int, row_counts: tuple[int, ...]) -> Iterator[Row]:
    blocks = workloads.ternary_blocks(outputs, inputs)
    packed, peer, peak = pq2.pack(blocks), peers.matmul_nbits(blocks, "PQ2_0"), limits.int8()
    for rows in row_counts:
        x = torch.randn(rows, inputs)
        ours, theirs = partial(cpuops.pq2_gemm, x, packed), partial(peer, x.numpy())
        check_agreement(peers.NAME, torch.from_numpy(theirs()), ours(), 0.02)
        times = race({"cpuops": ours, peers.NAME: theirs, "peak": peak.run}, rounds=9)
        peak_rate = peak.work / times.pop("peak").median
        yield {
            "shape": f"{outputs} × {inputs}",
            "rows": rows,
            **times,
            "speed-up": speedup(*times.values()),
            "of int8 peak": Share(2 * rows * outputs * inputs / times["cpuops"].median / peak_rate),
        }


def rows() -> Iterator[Row]:
    for shape in SHAPES:
        yield from _beside_peer(*shape, (1, 2, 4, 16, 64, 128, 512))


def cliffs() -> Iterator[Row]:
    return _beside_peer(6144, 2048, (3, 5, 6, 7, 8, 9, 13, 17, 31, 32, 33, 48, 63))


def streaming() -> Iterator[Row]:
    """One row, with more weights in rotation than any cache holds."""
    read = limits.read()
    for outputs, inputs in SHAPES:
        blocks, x = workloads.ternary_blocks(outputs, inputs), torch.randn(1, inputs)
        copies = cycle([pq2.pack(blocks) for _ in range(limits.BEYOND_CACHE // blocks.nbytes)])
        times = race({"cpuops": lambda: cpuops.pq2_gemm(x, next(copies)), "read": read.run})  # noqa: B023
        rate, bandwidth = blocks.nbytes / times["cpuops"].median, read.work / times["read"].median
        yield {
            "shape": f"{outputs} × {inputs}",
            "cpuops": times["cpuops"],
            "GB/s": round(rate / 1e9, 1),
            "of read bandwidth": Share(rate / bandwidth),
        }


def mlp() -> Iterator[Row]:
    shapes = ((6144, 2048), (6144, 2048), (2048, 6144))
    gate, up, down = (pq2.PQ2Linear.from_blocks(workloads.ternary_blocks(*s)) for s in shapes)

    def composite_silu(gate: Tensor, up: Tensor) -> Tensor:
        return F.silu(gate) * up

    situ = cpuops.SituGLU()
    activations = {
        "SiLU": (cpuops.SiluAndMul(), composite_silu),
        "SiTU": (situ, situ.forward_native),
    }
    for name, (activation, composite) in activations.items():
        for count in (1, 16, 512):
            x = torch.randn(count, 2048)
            steps = {
                "composite activation": lambda x=x, f=composite: down(f(gate(x), up(x))),
                "fused activation": lambda x=x, f=activation: down(f(gate(x), up(x))),
                "PQ2MLP": partial(cpuops.PQ2MLP(gate, up, down, activation), x),
            }
            for step, run in steps.items():
                check_agreement(step, run(), steps["PQ2MLP"](), 0.005)
            times = race(steps)
            gain = speedup(times["PQ2MLP"], times["composite activation"])
            yield {"activation": name, "rows": count, **times, "speed-up": gain}
