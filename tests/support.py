"""Inputs and comparisons that several test files share."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.nn.functional as F
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from tests import oracles
from torch_cpuops import pq2

ROOT = Path(__file__).parents[1]
ISAS = torch.ops.cpuops._supported_isas()
BACKENDS = [*ISAS, "composite"]
DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}


def assert_near(result, expected, tolerance=1e-5):
    """Each element is off by at most `tolerance` times the largest, plus its own rounding."""
    assert result.shape == expected.shape
    if result.numel():
        info = torch.finfo(result.dtype)
        floor = tolerance * expected.abs().max().item() + info.tiny * info.eps
        torch.testing.assert_close(
            result.double(), expected.double(), rtol=info.eps / 2, atol=floor
        )


def assert_same_bits(result, expected, equal_nan=False):
    torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=equal_nan)


def assert_gradients_near(function, oracle, *inputs, tolerance=2e-5):
    """Compares the gradients of a random weighted sum of all results with float64 autograd."""

    def gradients(function, inputs, weights=None):
        inputs = [x.detach().requires_grad_() for x in inputs]
        results = function(*inputs)
        results = results if isinstance(results, tuple) else (results,)
        weights = weights or [torch.randn(r.shape).to(r.dtype) for r in results]
        loss = sum((r * w).sum() for r, w in zip(results, weights, strict=True))
        return torch.autograd.grad(loss, inputs, materialize_grads=True), weights

    ours, weights = gradients(function, inputs)
    expected, _ = gradients(oracle, [x.double() for x in inputs], weights)
    for x, result, wanted in zip(inputs, ours, expected, strict=True):
        assert result.dtype == x.dtype
        assert_near(result, wanted, tolerance)


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def using_isa(name):
    before = torch.ops.cpuops._isa()
    torch.ops.cpuops._select_isa(name)
    try:
        yield
    finally:
        torch.ops.cpuops._select_isa(before)


class OpsCalled(TorchDispatchMode):
    """Collects the cpuops ops that run, with their arguments."""

    def __init__(self):
        super().__init__()
        self.calls = []

    @property
    def names(self):
        return [op.overloadpacket.__name__ for op, _ in self.calls]

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "cpuops":
            self.calls.append((op, args))
        return op(*args, **(kwargs or {}))


def jobs_of(call):
    """`(items, threads planned, threads that ran)` for each parallel region of a call."""
    torch.ops.cpuops._log_jobs(True)
    call()
    log = torch.ops.cpuops._log_jobs(False)
    return list(zip(log[::3], log[1::3], log[2::3], strict=True))


def run_python(*arguments, **environment):
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": str(ROOT), **environment},
        capture_output=True,
        text=True,
        timeout=600,
    )


def relaid(x, order=None, step=1, padding=1):
    """The same values with their axes stored in `order`, spaced out, and surrounded by NaN."""
    order = list(reversed(range(x.dim()))) if order is None else order
    sizes = [x.shape[axis] * step + 2 * padding for axis in order]
    room = torch.full(sizes, float("nan") if x.is_floating_point() else 99, dtype=x.dtype)
    view = room[tuple(slice(padding, size - padding, step) for size in sizes)]
    return view.permute([order.index(axis) for axis in range(x.dim())]).copy_(x.detach())


def draw_layout(data, x):
    order = data.draw(st.permutations(range(x.dim())))
    return relaid(x, order, data.draw(st.sampled_from([1, 1, 2])), data.draw(st.integers(0, 1)))


def delta_inputs(
    batch=1, tokens=20, heads=(2, 4), sizes=(16, 32), dtype=torch.float32, per_channel=False
):
    """`[q, k, v, g, beta]` with unit keys."""
    q = torch.randn(batch, tokens, heads[0], sizes[0])
    k = F.normalize(torch.randn_like(q), dim=-1)
    v = torch.randn(batch, tokens, heads[1], sizes[1])
    g = -0.3 * torch.rand(batch, tokens, heads[1], *sizes[:per_channel])
    beta = 2 * torch.rand(batch, tokens, heads[1])
    return [q.to(dtype), k.to(dtype), v.to(dtype), g, beta.to(dtype)]


def delta_state(inputs, count=None):
    q, _, v, _, _ = inputs
    return torch.randn(len(q) if count is None else count, v.shape[2], q.shape[3], v.shape[3])


def delta_net_inputs(batch, heads=(2, 4), sizes=(16, 32), features=40, taps=4, dtype=torch.float32):
    """The tensors of `delta_net_step`, in its order."""
    width = heads[1] * sizes[1]
    channels = 2 * heads[0] * sizes[0] + width
    shapes = [(batch, 1, n) for n in (features, channels, width)]
    shapes += [(batch, channels, taps), (batch, heads[1], *sizes), (channels, 1, taps)]
    shapes += [(heads[1], features)] * 2 + [(heads[1],)] * 2 + [(sizes[1],)]
    inputs = [torch.randn(shape) for shape in shapes]
    inputs[0] /= features**0.5
    return [x if x.dim() == 4 else x.to(dtype) for x in inputs]


def ternary(outputs, inputs, codes=4):
    """Blocks that use so many codes and both signs of scale, and their float64 matrix."""
    codes = torch.randint(codes, (outputs, inputs))
    scales = torch.randn(outputs, inputs // 128) / max(inputs, 1) ** 0.5
    return oracles.pq2_blocks(codes, scales), oracles.pq2_weight(codes, scales)


def random_rotation(features, block_size=64):
    return pq2.Rotation(block_size, torch.randint(2, (features,)) * 2 - 1)


def ternary_linear(inputs, outputs, bias=True, **options):
    bias = torch.randn(outputs) if bias else None
    return pq2.PQ2Linear.from_blocks(ternary(outputs, inputs)[0], bias, **options)
