"""The opt-in set whose delta rule multiplies with its state in bfloat16."""

import pytest
import torch

import torch_cpuops as cpuops
from tests import oracles
from tests.support import assert_same_bits, delta_inputs, delta_state, threads, using_isa

pytestmark = pytest.mark.skipif(
    "avx512_bf16" not in torch.ops.cpuops._supported_isas(with_opt_in=True),
    reason="this CPU lacks AVX512-BF16",
)


def rule(isa, inputs, state, **options):
    with using_isa(isa):
        return cpuops.gated_delta_rule(
            *inputs, initial_state=state, output_final_state=True, **options
        )


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize(("tokens", "sizes"), [(2, (3, 5)), (35, (33, 100)), (2000, (128, 128))])
@pytest.mark.parametrize("decay", [1, 0])
def test_it_rounds_differently_and_stays_within_its_stated_error(per_channel, tokens, sizes, decay):
    inputs = delta_inputs(1, tokens, (1, 2), sizes, torch.bfloat16, per_channel)
    inputs[3] *= decay
    state = delta_state(inputs)
    results = rule("avx512_bf16", inputs, state)
    exact = oracles.gated_delta_rule(*inputs, initial_state=state)
    for result, wanted, usual in zip(results, exact, rule("avx512", inputs, state), strict=True):
        assert (result - wanted).norm() < 0.01 * wanted.norm()
        assert not torch.equal(result, usual)


@pytest.mark.parametrize(("tokens", "other"), [(1, None), (20, 0), (20, 1), (20, 2)])
def test_one_token_and_other_dtypes_keep_their_bits(tokens, other):
    inputs = delta_inputs(2, tokens, sizes=(16, 40), dtype=torch.bfloat16)
    inputs = [x.float() if i == other else x for i, x in enumerate(inputs)]
    state = delta_state(inputs)
    assert_same_bits(rule("avx512_bf16", inputs, state), rule("avx512", inputs, state))


@pytest.mark.parametrize("count", [1, 16])
def test_a_sequence_feels_neither_threads_nor_neighbours(count):
    inputs, bounds = delta_inputs(1, 60, (1, 2), (48, 88), torch.bfloat16), [0, 1, 20, 60]
    inputs[2][0, 10, 0, 0] = float("nan")
    states = delta_state(inputs, 3)
    with threads(count):
        out, final = rule("avx512_bf16", inputs, states, cu_seqlens=torch.tensor(bounds))
    assert out[0, :10].isfinite().all()
    for i in range(3):
        span = slice(bounds[i], bounds[i + 1])
        alone = rule("avx512_bf16", [x[:, span] for x in inputs], states[i : i + 1])
        assert_same_bits((out[:, span], final[i : i + 1]), alone, equal_nan=True)
