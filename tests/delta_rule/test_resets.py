"""A decay of zero forgets any state, even one that has overflowed."""

import math

import pytest
import torch

import torch_cpuops as cpuops
from tests import oracles
from tests.support import (
    assert_near,
    assert_same_bits,
    delta_inputs,
    delta_net_inputs,
    delta_state,
    jobs_of,
    threads,
)
from torch_cpuops import fla
from torch_cpuops.delta_rule import delta_net_step

HUGE = 3e38
each_decay = pytest.mark.parametrize("per_channel", [False, True], ids=["head", "channel"])


def rule(*inputs, **options):
    return cpuops.gated_delta_rule(*inputs, output_final_state=True, **options)


def with_reset(tokens, at, per_channel=False, **options):
    """The inputs, and the oracle's results for the tokens from the reset on, as a new sequence."""
    inputs = delta_inputs(tokens=tokens, per_channel=per_channel, **options)
    inputs[3][:, at] = -math.inf
    return inputs, oracles.gated_delta_rule(*(x[:, at:] for x in inputs))


def filled(inputs, value):
    return delta_state(inputs).sign() * value


def assert_forgets(results, expected):
    (out, state), (wanted_out, wanted_state) = results, expected
    assert_near(out[:, -wanted_out.shape[1] :], wanted_out)
    assert_near(state, wanted_state)


@each_decay
def test_any_state_is_forgotten(backend, per_channel):
    for tokens, at, values in [(1, 0, 32), (1, 0, 7), (20, 0, 32), (12, 5, 7), (40, 37, 32)]:
        inputs, expected = with_reset(tokens, at, per_channel, sizes=(16, values))
        for value in (HUGE, math.inf, math.nan):
            state = filled(inputs, value)
            assert_forgets(rule(*inputs, initial_state=state), expected)
            assert_forgets((cpuops.gated_delta_rule_update(*inputs, state), state), expected)


@each_decay
def test_an_earlier_token_of_the_chunk_is_forgotten(backend, per_channel):
    for index, value in [*((i, math.nan) for i in range(5)), (1, 1e30), (2, math.inf), (3, 200)]:
        inputs, expected = with_reset(12, 7, per_channel)
        inputs[index][:, 3] = value
        assert_forgets(rule(*inputs), expected)


@pytest.mark.parametrize("tokens", [1, 20])
def test_one_channel_is_forgotten_alone(backend, tokens):
    inputs = delta_inputs(tokens=tokens, per_channel=True)
    inputs[3][:, 0, :, 3] = -math.inf
    state = delta_state(inputs)
    expected = oracles.gated_delta_rule(*inputs, initial_state=state)
    state[:, :, 3] = math.inf
    assert_forgets(rule(*inputs, initial_state=state), expected)
    state[:, :, 4] = math.nan
    assert all(x.isnan().all() for x in rule(*inputs, initial_state=state))


@pytest.mark.parametrize("tokens", [1, 20])
def test_a_steep_decay_comes_before_the_products(backend, tokens):
    inputs = delta_inputs(tokens=tokens)
    inputs[3][:, 0] = -60
    state = filled(inputs, HUGE)
    expected = oracles.gated_delta_rule(*inputs, initial_state=state)
    assert_forgets(rule(*inputs, initial_state=state), expected)


@each_decay
@pytest.mark.parametrize(("tokens", "at"), [(1, 0), (20, 0), (40, 21)])
def test_gradients(backend, per_channel, tokens, at):
    def gradients(function, inputs, state):
        leaves = [x.clone().requires_grad_() for x in (*inputs, state)]
        out, final = function(*leaves[:5], initial_state=leaves[5])
        return torch.autograd.grad(out[:, at:].sin().sum() + final.sin().sum(), leaves)

    inputs, _ = with_reset(tokens, at, per_channel, sizes=(16, 20))
    expected = gradients(oracles.gated_delta_rule, inputs, delta_state(inputs))
    for value in (HUGE, math.inf, math.nan):
        *found, of_state = gradients(rule, inputs, filled(inputs, value))
        for result, wanted in zip(found, expected, strict=False):
            assert_near(result[:, at:], wanted[:, at:], 2e-5)
        assert not of_state.any()


def test_the_gradients_of_a_huge_state_that_stays(isa):
    inputs = delta_inputs(tokens=20, sizes=(16, 20))
    leaves = [x.requires_grad_() for x in (*inputs, 1e25 * delta_state(inputs))]
    found, expected = (
        torch.autograd.grad(sum(map(torch.sum, f(*leaves[:5], initial_state=leaves[5]))), leaves)
        for f in (rule, oracles.gated_delta_rule)
    )
    for result, wanted in zip(found, expected, strict=True):
        assert_near(result, wanted, 2e-5)


@pytest.mark.parametrize("tokens", [1, 40])
def test_other_columns_keep_their_bits_on_any_threads(isa, tokens):
    inputs, _ = with_reset(tokens, tokens // 2, heads=(1, 1), sizes=(512, 256))
    state = delta_state(inputs)
    clean = rule(*inputs, initial_state=state)
    state[..., 5] = math.inf
    with threads(1):
        alone = rule(*inputs, initial_state=state)
    assert alone[1].isfinite().all()
    assert_same_bits([x[..., 6:] for x in alone], [x[..., 6:] for x in clean])
    with threads(4):
        assert jobs_of(lambda: rule(*inputs, initial_state=state))[0][0] > 1
        assert_same_bits(rule(*inputs, initial_state=state), alone, equal_nan=True)


def test_the_traced_composite():
    inputs, expected = with_reset(12, 5)
    compiled = torch.compile(rule, backend="eager", fullgraph=True)
    with cpuops.disabled():
        assert_forgets(compiled(*inputs, initial_state=filled(inputs, HUGE)), expected)
        out, _ = compiled(*inputs, initial_state=filled(inputs, math.nan))
    assert out[:, :5].isnan().all()


@pytest.mark.parametrize("function", [fla.chunk_gated_delta_rule, fla.fused_recurrent_kda])
def test_under_other_signatures(function):
    inputs, (out, state) = with_reset(12, 5, per_channel=function is fla.fused_recurrent_kda)
    options = {"initial_state": filled(inputs, HUGE).mT, "output_final_state": True}
    assert_forgets(function(*inputs, **options, state_v_first=True), (out, state.mT))


@pytest.mark.parametrize("value", [HUGE, math.nan])
def test_a_whole_step(backend, value):
    inputs = delta_net_inputs(2)
    inputs[8].fill_(100)  # A_log, whose exponential is infinite in float32
    out, _, state = oracles.delta_net_step(*inputs, 1e-5)
    inputs[4].fill_(value)
    assert_near(delta_net_step(*inputs, 1e-5), out)
    assert_near(inputs[4], state)
