"""Check the four core ops on real model shapes, and time them beside eager PyTorch."""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.library import isa
from ..activations import silu_and_mul, situ_glu
from ..delta_rule import gated_delta_rule, gated_delta_rule_update
from ..pq2 import dequantize, pack, pq2_gemm
from . import workloads
from .threads import set_threads
from .timing import check_agreement, race

# bfloat16 results carry about 0.002 of rounding, and int8 activations about 0.005 more.
_ERROR_LIMIT = 0.01


class _Case(NamedTuple):
    op: str
    shape: str
    ours: Callable[[], Tensor]
    eager: list[Callable[[], object]]  # the fastest form counts
    reference: Tensor


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-t", "--threads", type=int, help="(PyTorch's, within the CPU quota)")


def run(args: argparse.Namespace) -> None:
    if args.threads is not None and not 1 <= args.threads <= 1024:
        raise ValueError(f"--threads must be between 1 and 1024, got {args.threads}")
    set_threads(args.threads)
    torch.manual_seed(0)
    print(f"{isa()} kernels, {torch.get_num_threads()} threads, bfloat16 inputs")
    print("error: relative L2 against float64; times: median ± half the interquartile range\n")
    row = "{:<24} {:<26} {:>7} {:>15} {:>15} {:>9}".format
    print(row("op", "shape", "error", "cpuops", "PyTorch", "speed-up"))
    with torch.inference_mode():
        for cases in (_activations, _delta_rule, _gemm):
            for case in cases():
                error = check_agreement(case.op, case.ours(), case.reference, _ERROR_LIMIT)
                forms = {str(i): form for i, form in enumerate([case.ours, *case.eager])}
                ours, *others = race(forms, rounds=3).values()
                eager = min(others)
                ratio = f"{eager.median / ours.median:.1f}x"
                print(row(case.op, case.shape, f"{error:.0e}", str(ours), str(eager), ratio))


def _activations() -> Iterator[_Case]:
    x = torch.randn(512, 2 * 14336, dtype=torch.bfloat16)
    for ours, eager in (
        (silu_and_mul, workloads.eager_silu_and_mul),
        (situ_glu, workloads.eager_situ_glu),
    ):
        shape = "512 x 14336"
        yield _Case(ours.__name__, shape, partial(ours, x), [partial(eager, x)], eager(x.double()))


def _delta_rule() -> Iterator[_Case]:
    inputs, state = workloads.delta_rule_inputs(1, 512, 16, 32)
    q, k, v, g, beta = inputs

    def prefill() -> Tensor:
        return gated_delta_rule(q, k, v, g, beta, initial_state=state, output_final_state=True)[0]

    reference = workloads.eager_delta_rule([x.double() for x in inputs], state.double())[0]
    eager = partial(workloads.eager_chunked_delta_rule, inputs, state)
    yield _Case("gated_delta_rule", "512 tokens, 16/32 x 128", prefill, [eager], reference)

    token = [x[:, :1] for x in inputs]
    arguments = [*token, state.clone()]
    step = partial(gated_delta_rule_update, *arguments)
    eager_step = partial(workloads.eager_delta_rule, token, state)
    shape = "1 token, 16/32 x 128"
    yield _Case("gated_delta_rule_update", shape, step, [eager_step], reference[:, :1])


def _gemm() -> Iterator[_Case]:
    blocks = workloads.ternary_blocks(6144, 2048)
    packed, dense = pack(blocks), dequantize(blocks, torch.bfloat16)
    for rows in (1, 512):
        x = torch.randn(rows, 2048, dtype=torch.bfloat16)
        ours = partial(pq2_gemm, x, packed)
        # Without bfloat16 instructions, PyTorch multiplies many rows much faster in float32.
        eager: list[Callable[[], object]] = [
            partial(F.linear, x, dense),
            partial(F.linear, x.float(), dense.float()),
        ]
        reference = F.linear(x.double(), dense.double())
        yield _Case("pq2_gemm", f"{rows} x 2048 -> 6144", ours, eager, reference)
