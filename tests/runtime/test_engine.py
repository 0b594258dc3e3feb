"""Requests that share steps get the very logits that they get alone."""

import itertools

import pytest
import torch

import torch_cpuops as cpuops
from tests.support import assert_same_bits
from tests.transformers.generation.models import GREEDY, answer, fresh, pair, planned, prompt
from torch_cpuops.runtime import Sampling
from torch_cpuops.transformers import engine_on
from torch_cpuops.transformers.generation.plan import Plan


def engine_of(model, tokens_per_step=1024):
    engine = engine_on(cpuops.PrefixCache(model))
    engine.tokens_per_step = tokens_per_step
    return engine


def tokens(length, seed=0):
    return prompt(length, seed=seed)[0].tolist()


@pytest.mark.parametrize("index", [0, 1], ids=["plan", "modules"])
def test_greedy_tokens_are_those_of_generate(index):
    model, dense = pair("qwen35")[index], pair("qwen35")[1]
    expected = dense.generate(prompt(16), max_new_tokens=12, repetition_penalty=1.5, **GREEDY)
    stream = engine_on(cpuops.PrefixCache(model, 0)).stream(tokens(16), Sampling(1.5))
    with planned() as counts:
        assert list(itertools.islice(stream, 12)) == expected[0, 16:].tolist()
    assert counts.calls == (12, 0)[index]


@pytest.mark.parametrize("name", ["llama", "qwen35moe"])
def test_requests_join_and_leave_between_steps(name, monkeypatch):
    model, steps, stock = pair(name, "int8")[0], [], Plan.step
    engine, heard = engine_of(model, 32), {}
    arrivals = {0: tokens(5), 2: tokens(100, 1), 3: tokens(1, 2), 4: tokens(40, 3)}
    arrivals[14] = arrivals[2][:90] + tokens(9, 4)

    def step(plan, chunks):
        steps.append([len(chunk) for chunk, _ in chunks])
        return stock(plan, chunks)

    monkeypatch.setattr(Plan, "step", step)
    for time in range(24):
        if time in arrivals:
            heard[engine.add(arrivals[time], Sampling())] = []
        with planned() as counts:
            answered, is_busy = engine.step(), bool(engine.requests)
        assert counts.calls == is_busy
        for request in answered:
            heard[request].append(request.logits)
            if len(heard[request]) == 6:
                engine.remove(request)
    assert not engine.requests
    assert [1, 31] in steps and max(map(sum, steps)) == 32 and max(map(len, steps)) >= 3
    assert engine.prefixes.reused >= 84
    for logits, inputs in zip(heard.values(), arrivals.values(), strict=True):
        assert_same_bits(torch.stack(logits), answer(model, torch.tensor([inputs]), 6)[1][0])


def test_a_seed_gives_its_text_in_any_company():
    def text(others):
        engine, sampling = engine_of(pair("qwen2")[0]), Sampling(temperature=5.0, top_k=20)
        for seed in range(others):
            engine.add(tokens(7, seed), sampling)
        stream = engine.stream(tokens(9), sampling, torch.Generator().manual_seed(1))
        return list(itertools.islice(stream, 8))

    assert text(0) == text(2)


def test_suppressed_tokens_are_never_chosen():
    model = fresh("qwen2")
    first = next(engine_of(model).stream(tokens(9), Sampling()))
    model.generation_config.suppress_tokens = [first]
    assert next(engine_of(model).stream(tokens(9), Sampling(biases={first: 100}))) != first


def test_a_failed_step_ends_its_requests_and_no_later_one(monkeypatch):
    def step(plan, chunks, stock=Plan.step):
        stock(plan, chunks[:1])
        raise KeyboardInterrupt

    model = pair("qwen35")[0]
    engine = engine_of(model)
    for seed in (0, 1):
        engine.add(tokens(40, seed), Sampling())
    engine.step()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Plan, "step", step)
        engine.step()
    assert not engine.requests
    request = engine.add(tokens(45), Sampling())
    while not engine.step():
        assert request.turn.reused == 24
    assert_same_bits(request.logits, answer(model, prompt(45), 1)[1][0, 0])


@pytest.mark.parametrize(
    ("inputs", "message"), [([], "at least one token"), ([1, 9999], "token 9999 is outside")]
)
def test_a_bad_prompt_is_refused_before_it_joins(inputs, message):
    engine = engine_of(pair("qwen2")[0])
    with pytest.raises(ValueError, match=message):
        engine.add(inputs, Sampling())
    assert not engine.requests
