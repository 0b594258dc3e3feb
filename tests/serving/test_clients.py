"""Many clients at once, of whom some fail, leave or stall."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import openai
import pytest

from torch_cpuops.runtime import Engine, Sampling
from torch_cpuops.serving import server as connections

from .served import KEY, LETTERS, NAME, PATIENCE, ask, outcome, request, serving, user, wait_until

LONG = 8000


def send(server, body, route="chat/completions"):
    """By a socket that reads nothing, and has little room for what comes."""
    text, connection = json.dumps(body), socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    connection.connect(server.address)
    head = f"POST /v1/{route} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {KEY}"
    connection.sendall(f"{head}\r\nContent-Length: {len(text)}\r\n\r\n{text}".encode())
    return connection


@pytest.fixture
def added(monkeypatch):
    """The requests that reach an engine."""
    requests, add = [], Engine.add
    monkeypatch.setattr(Engine, "add", lambda self, x: requests.append(x) or add(self, x))
    return requests


@pytest.fixture
def gate(monkeypatch):
    """Engines compute only while it is set, but take and drop requests all the time."""
    gate, step = threading.Event(), Engine.step
    monkeypatch.setattr(Engine, "step", lambda self: step(self) if gate.wait(0.002) else [])
    yield gate
    gate.set()


def test_an_answer_among_others_is_the_one_given_alone(server, added, gate, monkeypatch):
    def answer(index, salt):
        fields = {"seed": index, "temperature": index % 3, "logprobs": True, "top_logprobs": 2}
        fields |= {"response_format": {"type": "json_object"}} if index % 4 == 3 else {}
        fields |= {"max_tokens": 10 + 3 * index, "extra_body": {"cache_salt": salt}}
        reply = ask(server, user("abcdefgh"[index] * 9 * index), index % 2, **fields)
        return outcome(reply), reply.choices[0].logprobs

    gate.set()
    alone = [answer(index, "alone") for index in range(8)]
    assert len({text for (text, _, _), _ in alone}) == 8
    gate.clear()
    together, choose = [], Sampling.choose
    note = lambda *x: together.append(len(server.engine.running)) or choose(*x)  # noqa: E731
    monkeypatch.setattr(Sampling, "choose", note)
    with ThreadPoolExecutor(8) as clients:
        replies = [clients.submit(answer, index, "together") for index in range(8)]
        wait_until(lambda: len(added) == 16)
        gate.set()
    assert [reply.result() for reply in replies] == alone and max(together) == 8


@pytest.mark.parametrize(("error", "words"), [(ValueError, "no good"), (KeyError, "a KeyError")])
def test_one_answers_error_is_its_own(server, added, gate, monkeypatch, stream, error, words):
    def choose(sampling, logits, history, generator, said, allowed):
        if sampling.min_p and said == 3:
            raise error("no good")
        return stock(sampling, logits, history, generator, said, allowed)

    stock = Sampling.choose
    monkeypatch.setattr(Sampling, "choose", choose)
    with ThreadPoolExecutor(2) as clients:
        bad = clients.submit(ask, server, user("hi"), stream, extra_body={"min_p": 0.5})
        good = clients.submit(ask, server, user("hi"), stream)
        wait_until(lambda: len(added) == 2)
        gate.set()
    with pytest.raises(openai.APIError, match=words):
        bad.result()
    assert outcome(good.result()) == outcome(ask(server, user("hi")))
    events = server.client.responses.create(
        model=NAME, input="a", stream=True, extra_body={"min_p": 1}
    )
    assert words in list(events)[-1].response.error.message


def test_a_fault_of_the_engine_leaves_nobody_waiting(server, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Engine, "step", lambda _: 1 / 0)
        with pytest.raises(openai.InternalServerError, match="ZeroDivisionError"):
            ask(server, user("hi"))
    assert outcome(ask(server, user("hi")))[1] == "length"


def test_a_client_that_leaves_a_stream_ends_its_answers(server, added):
    with request(server, user("hi"), stream=True, n=2, max_tokens=LONG) as chunks:
        next(chunk for chunk in chunks if chunk.choices[0].delta.content)
    wait_until(lambda: all(each.finish for each in added))
    assert [each.finish for each in added] == ["cancelled"] * 2


def test_a_client_that_leaves_during_its_prompt_ends_it(server, added, monkeypatch, stream):
    def step(engine):
        """One chunk of the prompt, and no more."""
        return [] if engine.running else stock(engine)

    stock = Engine.step
    monkeypatch.setattr(Engine, "step", step)
    monkeypatch.setattr(server.engine, "tokens_per_step", 16)
    with send(server, {"messages": user("z" * LONG), "stream": stream}):
        wait_until(lambda: server.engine.running)
    wait_until(lambda: added[0].finish)
    assert (added[0].finish, added[0].tokens) == ("cancelled", [])


def test_a_full_queue_is_a_429_until_a_place_is_free(write_model, added, gate):
    with serving(write_model({}), places=3, most_running=1) as server:
        with send(server, {"messages": user("hi"), "n": 2}):
            wait_until(lambda: len(added) == 2)
            with pytest.raises(openai.RateLimitError, match="3 places") as refusal:
                ask(server, user("hi"), n=2)
            assert refusal.value.response.headers["retry-after"] == "1"
        wait_until(lambda: added[1].finish)
        gate.set()
        assert len(ask(server, user("hi"), n=3).choices) == 3


def test_silent_sockets_hold_up_nobody_and_are_closed(server, monkeypatch):
    with ExitStack() as stack:
        for _ in range(260):
            stack.enter_context(socket.create_connection(server.address))
        assert outcome(ask(server, user("hi")))[1] == "length"
    monkeypatch.setattr(connections, "PATIENCE", 0.1)
    for said in (b"", b"GET /hea", b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\n"):
        if b"Host" in said:
            said += f"Authorization: Bearer {KEY}\r\nContent-Length: 9\r\n\r\n{{".encode()
        with socket.create_connection(server.address, PATIENCE) as silent:
            silent.sendall(said)
            assert silent.recv(1) == b""


def test_a_client_that_waits_for_its_answer_is_not_timed_out(server, gate, monkeypatch):
    monkeypatch.setattr(connections, "PATIENCE", 0.2)
    threading.Timer(0.7, gate.set).start()
    with send(server, {"messages": user("hi")}) as connection:
        assert connection.recv(12) == b"HTTP/1.1 200"


def test_a_client_that_never_reads_holds_up_nobody_and_is_dropped(server, added, monkeypatch):
    expected = outcome(ask(server, user("hi")))
    added.clear()
    monkeypatch.setattr(connections, "PATIENCE", 0.3)
    monkeypatch.setattr(connections, "READING_PATIENCE", 0.3)
    body = {"messages": user("hi"), "stream": True, "logit_bias": LETTERS, "max_tokens": LONG}
    with send(server, body | {"n": 8, "logprobs": True, "top_logprobs": 20}):
        wait_until(lambda: added)
        assert outcome(ask(server, user("hi"))) == expected
        wait_until(lambda: added[0].finish)
    assert added[0].finish == "cancelled"
