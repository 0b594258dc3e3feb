"""The sampler, against transformers' own."""

import pytest
import torch
import transformers

from tests.support import jobs_of, threads
from torch_cpuops.runtime import Sampling, argmax
from torch_cpuops.runtime.sampling import top_k


@pytest.mark.parametrize(
    "sampling",
    [
        Sampling(temperature=2.0),
        Sampling(temperature=0.7, top_k=3),
        Sampling(temperature=1.5, top_k=6, top_p=0.8),
        Sampling(temperature=1.0, top_k=100, top_p=0.0),
        Sampling(temperature=1.0, min_p=0.2, repetition_penalty=3.0),
    ],
)
def test_samples_follow_the_distribution_of_transformers(sampling):
    logits, history = torch.tensor([0.5, 2.0, -1.0, 1.2, 0.0, 1.6, -0.4, 0.9]), [1, 2, 1]
    processors = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(sampling.repetition_penalty),
            transformers.TemperatureLogitsWarper(sampling.temperature),
            transformers.TopKLogitsWarper(sampling.top_k or 8),
            transformers.TopPLogitsWarper(sampling.top_p),
            transformers.MinPLogitsWarper(sampling.min_p),
        ]
    )
    expected = processors(torch.tensor([history]), logits[None].clone())[0].softmax(0)
    generator = torch.Generator().manual_seed(0)
    draws = torch.tensor([sampling.choose(logits, history, generator) for _ in range(4000)])
    shares = draws.bincount(minlength=8) / len(draws)
    assert torch.equal(shares > 0, expected > 0)
    torch.testing.assert_close(shares, expected, atol=0.03, rtol=0)


def test_greedy_takes_logits_of_any_dtype(dtype):
    assert Sampling().choose(torch.tensor([0.5, 2.0, -3.0], dtype=dtype), [], None) == 1


@pytest.mark.parametrize("size", [1, 300, 12_800, 50_257])
@pytest.mark.parametrize("count", [1, 20])
def test_top_k_is_torchs(size, count):
    scores = torch.randn(3, size)
    scores[1, -1], scores[2, :15] = 9, scores[2, :15] + 9
    assert all(map(torch.equal, top_k(scores, count), scores.topk(min(count, size))))


def test_biases_and_the_penalties_on_the_answer():
    logits, history = torch.tensor([3.0, 2.0, 1.2]), [2, 2, 2, 0, 0, 1]
    assert Sampling(biases={2: 2.0}).choose(logits, history, None) == 2
    assert Sampling(biases={0: -torch.inf}).choose(logits, history, None) == 1
    assert Sampling(frequency_penalty=0.5).choose(logits, history, None, 3) == 0
    assert Sampling(frequency_penalty=0.5, presence_penalty=1).choose(logits, history, None, 3) == 2


def test_the_least_temperature_is_greedy():
    assert Sampling(temperature=1e-300).choose(torch.tensor([-9.0, 50.0, 49.0]), [], None) == 1


def test_penalties_count_only_the_answer():
    logits, history = torch.tensor([3.0, 2.5, 1.8, 0.0]), [2, 2, 2, 0, 0, 1]
    assert Sampling(frequency_penalty=0.4).choose(logits, history, None, 3) == 0
    assert Sampling(frequency_penalty=0.6).choose(logits, history, None, 3) == 1
    assert (
        Sampling(presence_penalty=0.9, frequency_penalty=0.2).choose(logits, history, None, 3) == 2
    )


@pytest.mark.parametrize("temperature", [0.0, 1.0])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_logits_that_are_not_numbers_choose_nothing(temperature, bad):
    with pytest.raises(ValueError, match="no token can be chosen"):
        Sampling(temperature=temperature).choose(torch.tensor([1.0, bad, 2.0]), [0], None)


@pytest.mark.parametrize("size", [1, 7, 1024, 2049, 50_000])
def test_argmax_takes_the_first_nan_or_the_first_of_the_best(size):
    scores = torch.randint(-500, 0, (9, size), generator=torch.manual_seed(size)).float()
    scores[1], scores[2, -1], scores[3, size // 2 :: 3] = -torch.inf, 1, torch.inf
    scores[4, size // 3 :: 1500], scores[5, -1], scores[6, 0] = torch.nan, torch.nan, torch.nan
    scores[7, size // 5], scores[7, size // 2] = -0.0, 0.0
    for form in (scores, scores.bfloat16(), scores.T.contiguous().T, scores[::2], scores[:0]):
        assert torch.equal(argmax(form), form.argmax(1))


def test_argmax_of_what_the_op_cannot_read():
    assert argmax(torch.tensor([[1, 1 + 1e-12]], dtype=torch.float64)).tolist() == [1]
    assert argmax(torch.empty(2, 5, device="meta")).shape == (2,)
    assert torch.compile(argmax, backend="eager")(torch.eye(3)).tolist() == [0, 1, 2]


def test_argmax_shares_one_row_among_the_threads():
    with threads(3):
        assert jobs_of(lambda: argmax(torch.zeros(1, 150_000))) == [(147, 3, 3)]
