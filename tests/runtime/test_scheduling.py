"""Who runs when, within what memory, and that nobody's trouble reaches another."""

import random

import pytest

from torch_cpuops.runtime import Request, Sampling
from torch_cpuops.runtime.pace import Pace

from .echo_model import POISON, Guesses, ask, assert_right, echo_engine, finish, greedy, text

each_kind = pytest.mark.parametrize("has_state", [False, True])


def held_bytes(engine):
    return engine.prefixes.nbytes + sum(job.turn.size() for job in engine._roster.running)


@each_kind
@pytest.mark.parametrize("max_bytes", [None, 60_000])
def test_a_random_crowd(has_state, max_bytes):
    engine, steps = echo_engine(has_state, rows=40, max_bytes=max_bytes, most_running=6)
    choose, requests, cancelled = random.Random(0), [], set()
    for seed in range(100):
        earlier = choose.choice([[], *(x.prompt + x.tokens for x in requests[-5:])])
        prompt = earlier[: choose.choice([20, 90, 200])] + text(choose.choice([1, 9, 70]), seed)
        count, options = choose.choice([0, 1, 8, 25]), {"key": choose.choice("aab")}
        guesses = greedy(prompt, count, has_state)
        guesses = [choose.choices([x, 0, POISON], [40, 6, 1])[0] for x in guesses]
        options |= {"constraint": Guesses(guesses)} if seed % 2 else {}
        prompt += [POISON] * (seed % 13 == 0)
        prompt = [x for x in prompt[:-1] if x != POISON] + prompt[-1:]
        requests.append(ask(engine, prompt, count, scores_prompt=seed % 9 == 0, **options))
        for _ in range(choose.choice([0, 1, 2, 9])):
            engine.step()
            assert held_bytes(engine) <= (max_bytes or 1 << 30) and len(engine.running) <= 6
        if seed % 10 == 0 and not (request := choose.choice(requests[-4:])).finish:
            engine.remove(request)
            cancelled.add(request)
    finish(engine)
    for request in requests:
        ending = "error" if POISON in request.prompt else "length"
        assert request.finish == ("cancelled" if request in cancelled else ending)
        assert_right(request, has_state)
        if request.finish == "length":
            assert len(request.tokens) == request.max_tokens
            assert len(request.prompt_logprobs) == request.scores_prompt * (len(request.prompt) - 1)
    assert cancelled and max(map(len, steps)) >= 3 and sum(x.reused for x in requests) > 1000


def test_a_long_prompt_holds_up_neither_answers_nor_short_prompts():
    engine, steps = echo_engine(rows=32)
    first = ask(engine, text(3), 50)
    engine.step()
    long, short = ask(engine, text(1000, 1), 1), ask(engine, text(10, 2), 1)
    for _ in range(10):
        engine.step()
    assert (len(first.tokens), short.finish, long.finish) == (11, "length", None)
    engine.remove(long)
    engine.step()
    assert max(map(sum, steps)) <= 34 and steps[-1] == [1] and long.finish == "cancelled"


@pytest.mark.parametrize("row", [0.02, 0.3])
def test_the_pace_keeps_a_pause_under_ten_steps(row):
    pace, position, pauses = Pace(), 0, []
    pace.note(1.0, 1, 0, 0)
    while position < 4000:
        rows = pace.prompt_rows(position)
        pauses.append(1 + rows * row * (1 + position / 1000))
        pace.note(pauses[-1], 1, rows, position)
        position += rows
    assert max(pauses) < 10 and sum(pauses) / len(pauses) > 4


def test_answers_that_outgrow_the_memory_take_turns():
    engine, _ = echo_engine(max_bytes=30_000, drafts=False)
    requests, were_set_aside = [ask(engine, text(5, seed), 260) for seed in range(2)], False
    while engine.running or engine.waiting:
        engine.step()
        were_set_aside |= any(request.tokens for request in engine.waiting)
        assert held_bytes(engine) <= 30_000
    assert were_set_aside
    for request in requests:
        assert len(request.tokens) == 260
        assert_right(request, False)


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([], {}, "at least one token"),
        ([1, 9999], {}, "token 9999 is outside"),
        ([1], {"sampling": Sampling(biases={-1: 1.0})}, "token -1 is outside"),
        ([1], {"max_tokens": -1}, "at least 0"),
        ([1], {"max_tokens": 10_000}, r"memory holds \d+ tokens of one request"),
    ],
)
def test_a_bad_request_is_refused_before_it_joins(prompt, options, message):
    engine, _ = echo_engine(max_bytes=30_000)
    with pytest.raises(ValueError, match=message):
        engine.add(Request(prompt, **{"sampling": Sampling(), "max_tokens": 1} | options))
    assert not engine.waiting


@each_kind
def test_a_callers_own_failure_ends_only_its_request(has_state):
    engine, _ = echo_engine(has_state)
    nothing = Guesses([])
    nothing.allowed = lambda: b""
    deaf = ask(engine, text(9), 9, listener=lambda _: 1 / 0)
    stuck, fine = ask(engine, text(9), 9, constraint=nothing), ask(engine, text(9), 9)
    finish(engine)
    assert type(deaf.error) is ZeroDivisionError and "leave no token" in str(stuck.error)
    assert fine.tokens == greedy(text(9), 9, has_state)


@each_kind
@pytest.mark.parametrize("way", ["end token", "listener", "constraint", "limit"])
def test_an_answer_ends_inside_a_draft(has_state, way):
    (engine, steps), expected = echo_engine(has_state), greedy(text(30), 9, has_state)
    guesses = Guesses(expected)
    guesses.is_finished = lambda: way == "constraint" and len(guesses.tokens) == 6
    request = ask(
        engine,
        text(30),
        3 if way == "limit" else 9,
        constraint=guesses,
        end_tokens=expected[2:3] if way == "end token" else (),
        listener=lambda own: way == "listener" and len(own.tokens) == 3,
    )
    finish(engine)
    assert (request.tokens, request.finish) == (
        expected[:3],
        "length" if way == "limit" else "stop",
    )
    assert steps[-1] == [2 if way == "limit" else 6]
    later = ask(engine, text(30) + expected[:3] + [1, 2], 4)
    finish(engine)
    assert later.reused >= 30
    assert_right(later, has_state)


def test_an_end_token_at_the_limit_is_a_stop():
    engine, _ = echo_engine()
    request = ask(engine, text(9), 1, end_tokens=greedy(text(9), 1, False))
    assert engine.step() == [request] and request.finish == "stop"
