import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import torch_cpuops as cpuops
from tests import oracles
from tests.pairwise import pairwise
from tests.support import (
    BACKENDS,
    DTYPES,
    ISAS,
    assert_gradients_near,
    assert_near,
    assert_same_bits,
    delta_inputs,
    delta_state,
    draw_layout,
    relaid,
    threads,
)

DECAY_KINDS = {"head": False, "channel": True}
each_decay_kind = pytest.mark.parametrize("per_channel", DECAY_KINDS.values(), ids=DECAY_KINDS)


def rule(*inputs, **options):
    return cpuops.gated_delta_rule(*inputs, output_final_state=True, **options)


def check(inputs, tolerance=1e-5, **options):
    out, state = rule(*inputs, **options)
    assert (out.dtype, state.dtype) == (inputs[2].dtype, torch.float32)
    assert out.is_contiguous()
    assert state.is_contiguous()
    expected_out, expected_state = oracles.gated_delta_rule(*inputs, **options)
    assert_near(out, expected_out, tolerance)
    assert_near(state, expected_state, tolerance)


def check_gradients(inputs, state, **options):
    def with_state(function):
        return lambda *tensors: function(*tensors[:5], initial_state=tensors[5], **options)

    assert_gradients_near(with_state(rule), with_state(oracles.gated_delta_rule), *inputs, state)


@pairwise(
    backend=BACKENDS,
    dtype=DTYPES,
    per_channel=DECAY_KINDS,
    tokens=[0, 1, 2, 3, 15, 16, 17, 31, 32, 33, 65],
)
def test_every_length_around_the_chunks(backend, dtype, per_channel, tokens):
    inputs = delta_inputs(2, tokens, dtype=dtype, per_channel=per_channel)
    check(inputs)
    check(inputs, initial_state=delta_state(inputs), use_qk_l2norm_in_kernel=True, scale=0.3)


@pairwise(
    backend=BACKENDS,
    per_channel=DECAY_KINDS,
    tokens=[1, 19],
    shape=[((1, 2), (96, 192)), ((3, 3), (7, 33)), ((16, 48), (33, 7))],
)
def test_uneven_sizes(backend, per_channel, tokens, shape):
    heads, sizes = shape
    inputs = delta_inputs(1, tokens, heads, sizes, per_channel=per_channel)
    check(inputs, initial_state=delta_state(inputs))


DECAYS = {
    "1e-12": lambda g: g.fill_(math.log(1e-12)),
    "none": lambda g: g.zero_(),
    "one -inf": lambda g: g[:, 21].fill_(-math.inf),
    "all -inf": lambda g: g.fill_(-math.inf),
    "one -1e4": lambda g: g[:, 3].fill_(-1e4),
}


@pairwise(backend=BACKENDS, per_channel=DECAY_KINDS, decay=list(DECAYS))
def test_extreme_decay(backend, per_channel, decay):
    inputs = delta_inputs(tokens=40, per_channel=per_channel)
    DECAYS[decay](inputs[3])
    state = delta_state(inputs)
    check(inputs, initial_state=state)
    check_gradients(inputs, state)


@pytest.mark.parametrize("beta", [0.999, 1.999])
def test_nearly_equal_keys_with_slow_decay(backend, beta):
    q, k, v, g, betas = delta_inputs(tokens=200)
    k = F.normalize(k[:, :1] + 1e-3 * torch.randn_like(k), dim=-1)
    # At beta = 2 nothing damps an error, so float32's rounding adds up over the 200 tokens.
    check([q, k, v, g / 1e4, betas.fill_(beta)], tolerance=200 * 2**-22)


@pytest.mark.parametrize("size", [1e-4, 0])
def test_epsilon_is_under_the_root(backend, size):
    q, k, *rest = inputs = delta_inputs()
    state = delta_state(inputs)
    check([q * size, k * size, *rest], initial_state=state, use_qk_l2norm_in_kernel=True)
    check_gradients([q * size, k * size, *rest], state, use_qk_l2norm_in_kernel=True)


@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64])
def test_packed_sequences(backend, index_dtype):
    inputs, bounds = delta_inputs(tokens=8), torch.tensor([0, 3, 3, 8], dtype=index_dtype)
    state = delta_state(inputs, 3)
    check(inputs, cu_seqlens=relaid(bounds, step=2))
    check(inputs, initial_state=state, cu_seqlens=bounds)
    assert_same_bits(rule(*inputs, initial_state=state, cu_seqlens=bounds)[1][1], state[1])


def test_gates_may_each_have_their_own_dtype(backend):
    q, k, v, g, beta = delta_inputs(dtype=torch.bfloat16)
    check([q, k, v, g.half(), beta.float()])
    check([q, k, v, g.double(), beta])


@given(data=st.data())
def test_any_shape_and_strides(isa, data):
    sizes = data.draw(st.tuples(st.integers(1, 40), st.sampled_from([1, 4, 16, 23, 48])))
    heads = data.draw(st.sampled_from([(1, 1), (1, 3), (2, 4)]))
    tokens, per_channel = data.draw(st.sampled_from([1, 4, 18, 35])), data.draw(st.booleans())
    inputs = delta_inputs(2, tokens, heads, sizes, torch.bfloat16, per_channel)
    state = delta_state(inputs)
    check(inputs, initial_state=state)
    laid = [draw_layout(data, x) for x in inputs]
    results = rule(*laid, initial_state=draw_layout(data, state))
    assert_same_bits(results, rule(*inputs, initial_state=state))


def test_a_cut_sequence_continues_from_its_state(backend):
    inputs = delta_inputs(tokens=36)
    whole, final = rule(*inputs)
    for cut in range(37):
        first, state = rule(*(x[:, :cut] for x in inputs))
        kept = state.clone()
        second, last = rule(*(x[:, cut:] for x in inputs), initial_state=state)
        assert_same_bits(state, kept)
        assert_near(torch.cat([first, second], 1), whole)
        assert_near(last, final)


@pytest.mark.parametrize("poisoned", [2, 3, 4])
def test_a_nan_stays_in_its_head_and_after_its_token(backend, poisoned):
    inputs = delta_inputs(batch=2)
    clean, clean_state = rule(*inputs)
    inputs[poisoned][1, 5, 2] = math.nan
    out, state = rule(*inputs)
    clean[1, 5:, 2] = clean_state[1, 2] = math.nan
    assert_same_bits((out, state), (clean, clean_state), equal_nan=True)


def test_a_sequence_does_not_feel_its_neighbours(isa):
    inputs, bounds = delta_inputs(tokens=40), [0, 1, 22, 40]
    state = delta_state(inputs, 3)
    out, final = rule(*inputs, initial_state=state, cu_seqlens=torch.tensor(bounds))
    for i in range(3):
        span = slice(bounds[i], bounds[i + 1])
        alone = rule(*(x[:, span] for x in inputs), initial_state=state[i : i + 1])
        assert_same_bits(alone, (out[:, span], final[i : i + 1]))


def test_final_state_only_on_request(backend):
    for tokens in (1, 20):
        inputs = delta_inputs(tokens=tokens)
        state = delta_state(inputs)
        out, final = cpuops.gated_delta_rule(*inputs, initial_state=state)
        assert final is None
        assert_same_bits(out, rule(*inputs, initial_state=state)[0])


def test_empty_batch_and_empty_values(backend):
    assert rule(*delta_inputs(batch=0))[1].shape == (0, 4, 16, 32)
    assert rule(*delta_inputs(sizes=(8, 0)))[0].shape == (1, 20, 4, 0)
    assert rule(*delta_inputs(tokens=0), cu_seqlens=torch.tensor([0]))[1].shape == (0, 4, 16, 32)


@pairwise(backend=BACKENDS, dtype=DTYPES, per_channel=DECAY_KINDS, tokens=[0, 1, 20])
def test_update_advances_the_state_in_place(backend, dtype, per_channel, tokens):
    inputs = delta_inputs(2, tokens, dtype=dtype, per_channel=per_channel)
    for state in (delta_state(inputs), relaid(delta_state(inputs))):
        options = {"use_qk_l2norm_in_kernel": True, "scale": 0.5}
        expected = oracles.gated_delta_rule(*inputs, initial_state=state.clone(), **options)
        assert_near(cpuops.gated_delta_rule_update(*inputs, state, **options), expected[0])
        assert_near(state, expected[1])


@pytest.mark.parametrize("packed", [False, True])
def test_update_touches_only_its_slots_of_a_padded_pool(backend, packed):
    inputs = delta_inputs(1, 6) if packed else delta_inputs(3, 1)
    bounds = torch.tensor([0, 3, 5, 6]) if packed else None
    memory = torch.randn(5, 4 * 16 * 32 + 7)
    expected_memory = memory.double()
    pool, expected_pool = (m[:, :-7].view(5, 4, 16, 32) for m in (memory, expected_memory))
    expected, states = oracles.gated_delta_rule(
        *inputs, initial_state=pool[[3, 0, 1]], cu_seqlens=bounds
    )
    (expected[0, 3:5] if packed else expected[1]).zero_()
    expected_pool[[3, 1]] = states[[0, 2]]

    indices = torch.tensor([3, -1, 1])
    out = cpuops.gated_delta_rule_update(*inputs, pool, state_indices=indices, cu_seqlens=bounds)
    assert_near(out, expected)
    assert_near(memory, expected_memory)
    assert_same_bits(memory[[0, 2, 4]].double(), expected_memory[[0, 2, 4]])
    assert_same_bits(memory[:, -7:].double(), expected_memory[:, -7:])


@pairwise(
    isa=ISAS, dtype=DTYPES, per_channel=DECAY_KINDS, normalize=[False, True], tokens=[0, 1, 16, 37]
)
def test_gradients(isa, dtype, per_channel, normalize, tokens):
    inputs = delta_inputs(2, tokens, sizes=(19, 33), dtype=dtype, per_channel=per_channel)
    check_gradients(
        [relaid(x) for x in inputs], delta_state(inputs), use_qk_l2norm_in_kernel=normalize
    )


@each_decay_kind
def test_gradients_across_checkpoints_and_packed_sequences(isa, per_channel):
    inputs = delta_inputs(1, 1100, (1, 2), (8, 8), per_channel=per_channel)
    inputs[3] /= 100  # so that the first tokens still matter at the end
    check_gradients(inputs, delta_state(inputs, 3), cu_seqlens=torch.tensor([0, 1061, 1061, 1100]))


def test_gradients_without_any_state(isa):
    functions = (cpuops.gated_delta_rule, oracles.gated_delta_rule)
    assert_gradients_near(*(lambda *x, f=f: f(*x)[0] for f in functions), *delta_inputs())


def test_layer_passes_its_options_on(backend):
    inputs = delta_inputs(tokens=5)
    options = {"initial_state": delta_state(inputs, 2), "cu_seqlens": torch.tensor([0, 2, 5])}
    results = cpuops.GatedDeltaRule(0.7, True)(*inputs, output_final_state=True, **options)
    assert_same_bits(results, rule(*inputs, scale=0.7, use_qk_l2norm_in_kernel=True, **options))


@pairwise(isa=ISAS, per_channel=DECAY_KINDS, heads=[(2, 6), (1, 8), (3, 15)], tokens=[1, 35])
def test_value_heads_that_share_their_keys(isa, per_channel, heads, tokens):
    """With work to spare, a thread takes several at once, which must not show."""
    inputs = delta_inputs(3, tokens, heads, (10, 16), per_channel=per_channel)
    options = {"initial_state": delta_state(inputs), "use_qk_l2norm_in_kernel": True}
    repeated = [x.repeat_interleave(heads[1] // heads[0], dim=2) for x in inputs[:2]]
    with threads(1):
        assert_same_bits(rule(*inputs, **options), rule(*repeated, *inputs[2:], **options))
        check_gradients(inputs, options.pop("initial_state"), **options)


@each_decay_kind
def test_gradients_of_a_large_group_across_checkpoints(isa, per_channel):
    inputs = delta_inputs(1, 530, (1, 9), (8, 8), per_channel=per_channel)
    inputs[3] /= 100
    check_gradients(inputs, delta_state(inputs), use_qk_l2norm_in_kernel=True)


@pairwise(isa=ISAS, per_channel=DECAY_KINDS, poisoned=range(5), value=[math.nan, math.inf])
def test_a_bad_input_spoils_no_gradient_that_it_cannot_reach(isa, per_channel, poisoned, value):
    def gradients(function, dtype):
        leaves = [x.to(dtype, copy=True).requires_grad_() for x in inputs]
        return torch.autograd.grad(function(*leaves)[0], leaves, weights.to(dtype))

    inputs = delta_inputs(tokens=40, per_channel=per_channel)
    weights = torch.randn_like(inputs[2])
    inputs[poisoned][0, 24].view(-1)[0] = value
    expected = gradients(oracles.gated_delta_rule, torch.float64)
    for ours, wanted in zip(gradients(rule, torch.float32), expected, strict=True):
        assert torch.equal(ours.isfinite(), wanted.isfinite())


@pytest.mark.parametrize("g", [-2e-8, -1e-7, -1e-5])
def test_a_faint_decay_is_within_its_stated_limit(isa, g):
    tokens = 100_000
    zeros = torch.zeros(1, tokens, 1, 1)
    gates = torch.full((1, tokens, 1), g), zeros[..., 0]
    _, state = rule(zeros, zeros, zeros, *gates, initial_state=torch.ones(1, 1, 1, 1))
    assert abs(math.log(state.item()) - tokens * g) <= 1e-7 * tokens
