"""The command line's token loop and sampler, against transformers' own."""

import itertools

import pytest
import torch
import transformers

from torch_cpuops.gguf import load_gguf
from torch_cpuops.transformers import Sampling, decoding, prepare_step, stream_tokens

from .tiny_models import PROMPT


@pytest.mark.parametrize("chunk", [5, 1024])
@pytest.mark.parametrize("prepared", [False, True])
def test_greedy_tokens_are_those_of_generate(path, contents, monkeypatch, chunk, prepared):
    monkeypatch.setattr(decoding, "_PREFILL_CHUNK", chunk)
    model = load_gguf(contents.write(path), activations="float")
    expected = model.generate(PROMPT, max_new_tokens=12, repetition_penalty=1.5)
    step = prepare_step(model) if prepared else None
    assert (step is not None) == prepared
    tokens = stream_tokens(model, PROMPT[0].tolist(), Sampling(repetition_penalty=1.5), step=step)
    assert list(itertools.islice(tokens, 12)) == expected[0, PROMPT.shape[1] :].tolist()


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


def test_a_long_prompt_is_attended_to_without_a_mask(path, contents, monkeypatch):
    monkeypatch.setattr(decoding, "_PREFILL_CHUNK", 6)
    model = load_gguf(contents.write(path), activations="float")
    with torch.profiler.profile(record_shapes=True) as profile:
        next(stream_tokens(model, PROMPT[0].tolist(), Sampling(), step=prepare_step(model)))
    attentions = [e for e in profile.events() if e.name.endswith("flash_attention_for_cpu")]
    assert [event.input_shapes[1][2] for event in attentions] == [6, 6, 6, 12, 4]
    assert not any(event.input_shapes[5] for event in attentions)
