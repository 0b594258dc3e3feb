"""Windows and states in the prefix cache, on a model whose logits spell out all that it saw."""

import random

import pytest

from .echo_model import ask, assert_right, echo_engine, finish, text

each_kind = pytest.mark.parametrize("has_state", [False, True])


def turn(engine, prompt, count, **options):
    request = ask(engine, prompt, count, **options)
    finish(engine)
    assert request.finish == "length"
    assert_right(request, engine.prefixes.has_state)
    return prompt + request.tokens


def test_a_window_is_cropped_while_it_can_be_and_else_goes_on_from_a_snapshot():
    engine, reused = echo_engine(drafts=False)[0], []
    turn(engine, text(20), 3)
    first = turn(engine, text(11) + text(89, 1), 200)
    reused.append(engine.prefixes.reused)
    for kept in (300, 97, 50):
        turn(engine, first[:kept] + text(5, 2), 1)
        reused.append(engine.prefixes.reused)
    assert reused == [11, 299, 84, 11]


@each_kind
@pytest.mark.parametrize("max_bytes", [6000, 1 << 30])
def test_random_conversations(has_state, max_bytes):
    engine, choose = echo_engine(has_state, max_bytes, rows=50)[0], random.Random(0)
    chats, reused = [text(10, seed) for seed in range(3)], 0
    for seed in range(80):
        chat = choose.choice(chats)
        kept = max(len(chat) - choose.choice([0, 0, 2, 7, 17, 40, 150]), 1)
        prompt = chat[:kept] + text(choose.choice([0, 1, 25, 80]), seed)
        chats[choose.randrange(3)] = turn(engine, prompt, choose.choice([1, 3, 30]))
        reused += engine.prefixes.reused
        assert engine.prefixes.nbytes <= max_bytes
    assert reused > 1500


@each_kind
@pytest.mark.parametrize("is_running", [False, True])
def test_prefixes_are_shared_only_under_one_key(has_state, is_running):
    engine = echo_engine(has_state)[0]
    ask(engine, text(100), 9, key="a")
    engine.step() if is_running else finish(engine)
    later = [ask(engine, text(100), 1, key=key) for key in ("b", None, "a")]
    finish(engine)
    assert [each.reused >= 84 if each.reused else None for each in later] == [None, None, True]


@each_kind
def test_answers_to_one_prompt_compute_it_once(has_state):
    engine, steps = echo_engine(has_state, rows=64)
    requests = [ask(engine, text(300), 3) for _ in range(4)]
    finish(engine)
    assert sum(map(sum, steps)) == 300 + 3 * 16 + 4 * 2
    for request in requests:
        assert_right(request, has_state)


def test_a_prompts_chunks_never_move_its_keys():
    engine, places = echo_engine(rows=100)[0], set()
    request = ask(engine, text(2000), 1)
    while not engine.step():
        places.add(engine._roster.running[0].turn.cache.layers[0].rooms[0].size(2))
    assert len(places) == 1 and request.finish == "length"
