"""The command line's token loop and the samplers, against transformers' own."""

import itertools

import pytest
import torch
import transformers

from torch_cpuops.transformers import Sampling, stream_tokens
from torch_cpuops.transformers.generation.choosing import top_k, with_top_k_first

from .models import GREEDY, pair, planned, prompt


def test_greedy_tokens_are_those_of_generate():
    model, dense = pair("qwen35")
    expected = dense.generate(prompt(16), max_new_tokens=12, repetition_penalty=1.5, **GREEDY)
    tokens = stream_tokens(model, prompt(16)[0].tolist(), Sampling(repetition_penalty=1.5))
    with planned() as counts:
        assert list(itertools.islice(tokens, 12)) == expected[0, 16:].tolist()
    assert counts.calls == 12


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
    draws = torch.tensor([sampling.choose(logits, history, generator) for _ in range(2000)])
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


@pytest.mark.parametrize("kind", ["plain", "ties", "few finite"])
@pytest.mark.parametrize("later", [(), (0.8,), (0.9, 0.1)])
def test_filters_on_the_best_tokens_give_the_same_scores(kind, later):
    scores = 2 * torch.randn(2, 50_257)
    if kind == "ties":
        scores[0, 100:400] = scores[0].topk(10).values[-1]
    if kind == "few finite":
        scores[1, 5:] = -torch.inf
    kinds = transformers.TopPLogitsWarper, transformers.MinPLogitsWarper
    stock = transformers.LogitsProcessorList(
        [transformers.TopKLogitsWarper(20), *(k(p) for k, p in zip(kinds, later, strict=False))]
    )
    expected = stock(None, scores)
    with torch.profiler.profile(record_shapes=True) as profile:
        found = with_top_k_first(type(stock)(stock))(None, scores)
    assert all(e.input_shapes[0][1] < 2000 for e in profile.events() if e.name == "aten::sort")
    if kind == "ties" and later:  # Which of the equals top-p keeps is up to the sort.
        found, expected = found.sort().values, expected.sort().values
    assert torch.equal(found, expected)


def test_generate_samples_from_the_stock_distribution_and_sorts_only_the_best():
    options = GREEDY | {"do_sample": True, "top_k": 8, "top_p": 0.9, "temperature": 2.0}
    options |= {"max_new_tokens": 1, "output_scores": True, "return_dict_in_generate": True}
    (model, dense), inputs = pair("qwen2"), torch.tensor([[7], [9]])
    expected = dense.generate(inputs, **options).scores[0].softmax(1)
    with torch.profiler.profile(record_shapes=True) as profile:
        draws = model.generate(inputs, num_return_sequences=1500, **options).sequences[:, 1]
    shapes = {e.name: e.input_shapes[0] for e in profile.events() if e.input_shapes}
    assert shapes["aten::sort"][1] == 9
    assert shapes["aten::multinomial"][1] <= 16
    shares = (
        torch.stack([row.bincount(minlength=expected.size(1)) for row in draws.view(2, -1)]) / 1500
    )
    assert torch.equal(shares > 0, expected > 0)
    torch.testing.assert_close(shares, expected, atol=0.04, rtol=0)


def test_without_top_k_a_seed_gives_the_stock_text():
    options, found = GREEDY | {"do_sample": True, "top_k": 0, "top_p": 0.8}, []
    for model in pair("qwen2"):
        torch.manual_seed(1)
        found.append(model.generate(prompt(5), max_new_tokens=12, **options))
    assert torch.equal(*found)
