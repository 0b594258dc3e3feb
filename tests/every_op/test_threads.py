import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torch_cpuops as cpuops
from tests import samples
from tests.pairwise import pairwise
from tests.support import ISAS, assert_same_bits, delta_inputs, delta_state, jobs_of, threads
from torch_cpuops import pq2


@pairwise(isa=ISAS, sample=samples.ALL, count=[4, 8])
def test_same_bits_at_any_thread_count(isa, sample, count):
    for tokens in (1, samples.TOKENS_FOR_FOUR_THREADS):
        inputs = sample.inputs(tokens)
        with threads(1):
            expected = samples.run(sample.function, inputs, sample.differentiable)
        with threads(count):
            assert_same_bits(samples.run(sample.function, inputs, sample.differentiable), expected)


@pytest.mark.parametrize("heads", [(16, 32), (1, 1)])  # a lone head is cut into panels
def test_same_bits_through_24_layers(isa, heads):
    def stack():
        q, k, v, g, beta = inputs
        state = start.clone()
        for layer in range(24):
            length = 1 if layer % 2 else None
            part = [x[:, :length] for x in (q, k, v, g, beta)]
            out = cpuops.gated_delta_rule_update(*part, state, use_qk_l2norm_in_kernel=True)
            v = v + out
        return v, state

    inputs = delta_inputs(1, 18, heads, (128, 128), torch.bfloat16)
    start = delta_state(inputs)
    expected = stack()
    for count in (1, 4, 8, 4, 8):
        with threads(count):
            assert_same_bits(stack(), expected)


@samples.each(samples.ALL)
def test_several_threads_really_work(sample):
    inputs = sample.inputs(samples.TOKENS_FOR_FOUR_THREADS)
    with threads(4):
        jobs = jobs_of(lambda: samples.run(sample.function, inputs, sample.differentiable))
    assert sum(ran == 4 for _, _, ran in jobs) >= 1 + sample.differentiable


def test_a_small_call_stays_on_one_thread():
    with threads(4):
        assert jobs_of(lambda: cpuops.silu_and_mul(torch.randn(1, 512))) == [(2, 1, 1)]


def one_row_calls():
    for outputs, inputs in ((17408, 5120), (5120, 17408), (6144, 2048), (2560, 9728)):
        layer = pq2.PQ2Linear(inputs, outputs, bias=False)
        yield lambda layer=layer: layer(torch.randn(1, layer.in_features))
    for value_heads in (16, 32, 48):
        inputs = delta_inputs(1, 1, (16, value_heads), (128, 128))
        yield lambda x=inputs: cpuops.gated_delta_rule_update(*x, delta_state(x))
    for function in (cpuops.silu_and_mul, cpuops.situ_glu):
        yield lambda function=function: function(torch.randn(1, 2 * 14336))


def test_96_threads_all_get_work_at_one_row():
    for call in one_row_calls():
        with threads(96):
            ((items, planned, _),) = jobs_of(call)
        assert items >= planned == 96


@given(
    items=st.integers(0, 10**12) | st.integers(0, 300),
    item_time=st.floats(1, 1e8),
    available=st.integers(1, 200),
)
def test_the_partition_gives_each_thread_a_fair_start(items, item_time, available):
    claim, *bounds = torch.ops.cpuops._partition(items, item_time, available)
    shares = [end - begin for begin, end in itertools.pairwise(bounds)]
    assert claim >= 1
    assert 1 <= len(shares) <= available
    assert bounds[0] == 0
    assert bounds[-1] <= items
    assert max(shares) - min(shares) <= 1
    assert min(shares) >= min(items, 1)


def test_only_long_jobs_leave_work_to_claim():
    _, *short = torch.ops.cpuops._partition(384, 400.0, 96)
    _, *long = torch.ops.cpuops._partition(38400, 400.0, 96)
    assert (len(short), short[-1]) == (97, 384)
    assert (len(long), long[-1]) == (97, 19200)
