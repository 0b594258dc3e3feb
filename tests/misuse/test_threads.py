"""Python threads, changing thread counts and the floating-point mode."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
import torch

import torch_cpuops as cpuops
from tests.samples import large_calls, valid_call
from tests.samples.draw import Draw
from tests.samples.raw import OP_NAMES, ops, run_all, run_on_copies
from tests.support import assert_same_bits, jobs_of


@pytest.fixture(autouse=True)
def two_threads():
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(threads)


def test_concurrent_calls_give_the_bits_of_lone_ones():
    calls = [*large_calls(), *((name, valid_call(name, Draw(name))) for name in OP_NAMES)]
    expected = run_all(calls)
    start = Barrier(4)

    def work(seed):
        order = Draw(seed).sample(2 * list(range(len(calls))), 2 * len(calls))
        start.wait()
        for i in order:
            assert_same_bits(run_on_copies(*calls[i]), expected[i])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def test_the_thread_count_may_change_between_calls():
    calls = large_calls()
    expected = run_all(calls)
    for threads in (1, 5, 2, 8, 3):
        torch.set_num_threads(threads)
        for call, wanted in zip(calls, expected, strict=True):
            ops._log_jobs(True)
            results = run_on_copies(*call)
            ran = max(ops._log_jobs(False)[2::3])
            assert_same_bits(results, wanted)
            assert min(threads, 2) <= ran <= threads, call[0]


def surviving_subnormals():
    """Of many subnormals, how many outlast a product that is spread over torch's threads."""
    subnormals = torch.ones(1 << 18, dtype=torch.int32).view(torch.float32)
    return (subnormals * 2).view(torch.int32).count_nonzero().item()


@pytest.mark.parametrize("flushing", [False, True])
def test_the_floating_point_mode_is_restored_on_every_thread(flushing):
    calls = large_calls()
    assert surviving_subnormals() == 1 << 18
    if not torch.set_flush_denormal(flushing):
        pytest.skip("torch cannot set the mode on this CPU")
    try:
        before = surviving_subnormals()
        assert (before < 1 << 18) == flushing
        for call in calls:
            run_on_copies(*call)
            assert surviving_subnormals() == before, call[0]
    finally:
        torch.set_flush_denormal(False)


def test_a_rehearsal_plans_for_many_threads_and_runs_on_one():
    x = torch.randn(64, 8192)
    expected, results = cpuops.silu_and_mul(x), []
    torch.ops.cpuops._rehearse(96)
    try:
        ((_, planned, ran),) = jobs_of(lambda: results.append(cpuops.silu_and_mul(x)))
    finally:
        torch.ops.cpuops._rehearse(0)
    assert (planned, ran) == (96, 1) and torch.equal(results[0], expected)
