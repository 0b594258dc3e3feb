"""On real layers, requests that share steps get the very bits that they get alone."""

import itertools

import pytest
import torch

import torch_cpuops as cpuops
from tests.transformers.generation.families import family_pair
from tests.transformers.generation.models import GREEDY, answer, fresh, pair, planned, prompt
from torch_cpuops.runtime import Request, Sampling
from torch_cpuops.transformers import engine_on
from torch_cpuops.transformers.generation.plan import Plan

from .echo_model import Guesses, finish


def engine_of(model, rows=1024, **options):
    engine = engine_on(cpuops.PrefixCache(model), **options)
    engine.tokens_per_step, engine.pace.prompt_rows = rows, lambda position: rows
    return engine


def tokens(length, seed=0):
    return prompt(length, seed=seed)[0].tolist()


def model_of(name):
    return family_pair(name)[0] if name == "gemma2" else pair(name, "int8")[0]


@pytest.fixture
def steps(monkeypatch):
    """Each step's chunks."""
    seen, stock = [], Plan.step
    monkeypatch.setattr(Plan, "step", lambda plan, x: seen.append(x) or stock(plan, x))
    return seen


def assert_as_generate(model, request):
    sequence, logits = answer(model, torch.tensor([request.prompt]), len(request.tokens))
    assert request.prompt + request.tokens == sequence[0].tolist()
    scores = logits[0].log_softmax(1)
    assert [x.value for x in request.logprobs] == scores.amax(1).tolist()
    assert [[v for _, v in x.top] for x in request.logprobs] == scores.topk(3).values.tolist()
    assert [x.top[0][0] for x in request.logprobs] == request.tokens


@pytest.mark.parametrize("index", [0, 1], ids=["plan", "modules"])
def test_greedy_tokens_are_those_of_generate(index):
    model, dense = pair("qwen35")[index], pair("qwen35")[1]
    expected = dense.generate(prompt(16), max_new_tokens=12, repetition_penalty=1.5, **GREEDY)
    engine = engine_on(cpuops.PrefixCache(model, 0), max_bytes=1 << 30, drafts=False)
    with planned() as counts:
        assert list(engine.stream(tokens(16), Sampling(1.5), None, 12)) == expected[0, 16:].tolist()
    assert counts.calls == (12, 0)[index]


@pytest.mark.parametrize("name", ["llama", "qwen35moe", "gemma2"])
def test_requests_join_and_leave_between_steps(name, steps):
    model, requests = model_of(name), []
    engine = engine_of(model, 32)
    arrivals = {0: tokens(5), 2: tokens(100, 1), 3: tokens(1, 2), 4: tokens(40, 3)}
    arrivals[14] = arrivals[2][:90] + tokens(9, 4)
    for time in range(24):
        if time in arrivals:
            requests.append(Request(arrivals[time], Sampling(), 6, top_logprobs=3))
            engine.add(requests[-1])
        is_busy = bool(engine.running or engine.waiting)
        with planned() as counts:
            engine.step()
        assert counts.calls == is_busy
    assert any(len(step) == 2 and len(step[1].tokens) == 32 for step in steps)
    assert max(map(len, steps)) >= 3 and requests[-1].reused >= 84
    for request in requests:
        assert request.finish == "length"
        assert_as_generate(model, request)


@pytest.mark.parametrize("name", ["llama", "qwen35", "gemma2"])
def test_a_seed_gives_its_bits_in_any_company_and_with_any_drafts(name, steps):
    def said(others=0, guesses=None):
        engine, sampling = engine_of(model_of(name), 16), Sampling(1.1, 5.0, 20, 0.95, 0, 0.1, 0.1)
        for seed in range(others):
            engine.add(Request(tokens(30 * seed + 1, seed), sampling, 9))
        request = Request(tokens(20), sampling, 24, (), torch.Generator().manual_seed(1))
        request.top_logprobs, request.constraint = 2, guesses and Guesses(guesses)
        engine.add(request)
        steps.clear()
        finish(engine)
        return request.tokens, request.logprobs

    alone, count = said(), len(steps)
    guesses = [token + (at % 9 == 8) for at, token in enumerate(alone[0])]
    assert said(guesses=guesses) == alone and len(steps) < count - 8
    assert said(others=3) == said(others=3, guesses=guesses) == alone


@pytest.mark.parametrize("name", ["llama", "qwen35"])
def test_an_answer_that_repeats_itself_takes_fewer_steps(name, steps):
    def said(drafts):
        engine = engine_of(model_of(name), drafts=drafts)
        steps.clear()
        return list(engine.stream(tokens(9), Sampling(biases={5: 1e4}), None, 60)), len(steps)

    (drafted, few), (plain, many) = said(True), said(False)
    assert drafted == plain and many == 60 and few < 20


@pytest.mark.parametrize("index", [0, 1], ids=["plan", "modules"])
def test_a_prompts_scores_are_the_dense_models(index):
    engine, found = engine_of(pair("qwen35")[index], 16), []
    for count in (0, 2):  # The second finds its prompt in the cache, without the scores.
        request = Request(tokens(40), Sampling(), count, top_logprobs=1, scores_prompt=True)
        engine.add(request)
        finish(engine)
        assert len(request.tokens) == count
        found.append(request.prompt_logprobs)
    assert found[0] == found[1]
    scores = pair("qwen35")[1](prompt(40)).logits[0, :-1].detach().log_softmax(1)
    expected = scores.gather(1, prompt(40)[0, 1:, None])[:, 0].tolist()
    assert [x.value for x in found[0]] == pytest.approx(expected, abs=1e-3)
    assert [x.top[0][0] for x in found[0]] == scores.argmax(1).tolist()


def test_a_constraint_picks_the_best_that_it_allows():
    model, odd = pair("qwen2")[0], Guesses([])
    odd.allowed = lambda: b"\xaa" * 8
    engine = engine_of(model)
    engine.add(request := Request(tokens(9), Sampling(), 5, constraint=odd))
    finish(engine)
    allowed = {"prefix_allowed_tokens_fn": lambda *_: [*range(1, 64, 2)]}
    assert request.tokens == answer(model, prompt(9), 5, **allowed)[0][0, 9:].tolist()


def test_suppressed_tokens_are_never_chosen():
    model = fresh("qwen2")
    first = next(engine_of(model).stream(tokens(9), Sampling()))
    model.generation_config.suppress_tokens = [first]
    assert next(engine_of(model).stream(tokens(9), Sampling(biases={first: 100}))) != first


@pytest.mark.parametrize("name", ["llama", "qwen35"])
def test_a_closed_stream_files_its_turn(name):
    engine = engine_of(model_of(name), drafts=False)
    stream = engine.stream(tokens(50), Sampling())
    said = list(itertools.islice(stream, 5))
    stream.close()
    engine.add(request := Request(tokens(50) + said + [7, 8], Sampling(), 3, top_logprobs=3))
    finish(engine)
    assert request.reused == 54
    assert_as_generate(model_of(name), request)


@pytest.mark.parametrize("failure", [KeyboardInterrupt, MemoryError])
def test_a_step_that_fails_half_way_spoils_no_answer(failure, monkeypatch):
    def step(plan, chunks, stock=Plan.step):
        stock(plan, chunks[:1])
        raise failure

    model = pair("qwen35")[0]
    engine = engine_of(model)
    requests = [Request(tokens(40, seed), Sampling(), 4, top_logprobs=3) for seed in (0, 1)]
    for request in requests:
        engine.add(request)
    engine.step()
    with monkeypatch.context() as patch:
        patch.setattr(Plan, "step", step)
        if failure is MemoryError:
            engine.step()
        else:
            with pytest.raises(KeyboardInterrupt):
                engine.step()
            assert [request.finish for request in requests] == ["cancelled"] * 2
            requests = [Request(tokens(45), Sampling(), 4, top_logprobs=3)]
            engine.add(requests[0])
    finish(engine)
    for request in requests:
        assert request.reused == (24 if failure is KeyboardInterrupt else 0)
        assert request.finish == "length"
        assert_as_generate(model, request)
