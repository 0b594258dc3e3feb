"""Whom `serve` answers. Nothing here listens or connects."""

import socket

import pytest
from starlette.responses import PlainTextResponse
from starlette.testclient import TestClient

from torch_cpuops import serving
from torch_cpuops.commands import serve as command
from torch_cpuops.commands.cli import main
from torch_cpuops.serving.guard import Guard


def get(headers, route="/v1/models", hosts=(), keys=(), address="127.0.0.1"):
    guard = Guard(PlainTextResponse("ok"), hosts, keys)
    return TestClient(guard, f"http://{address}:8000").get(route, headers=headers)


@pytest.mark.parametrize(
    "name", ["localhost", "LOCALHOST:1", "127.0.0.2:80", "[::1]:8", "Mine.test"]
)
def test_own_names_are_answered(name):
    assert get({"host": name, "origin": f"https://{name}"}, hosts=["mine.TEST"]).text == "ok"


def test_the_address_that_a_request_came_to_is_its_own():
    assert get({}, address="192.0.2.1").text == "ok"


@pytest.mark.parametrize(
    "name",
    ["a.test", "localhost.a.test", "127.0.0.1.a.test", "localhost:1@a.test", "192.0.2.1", "[", ""],
)
def test_foreign_names_are_refused(name):
    for header, value in (("Host", name), ("Origin", f"http://{name}"), ("Origin", "null")):
        reply = get({header: value, "authorization": "Bearer k"}, "/health", keys=["k"])
        assert reply.status_code == 403 and header in reply.json()["error"]["message"]


@pytest.mark.parametrize(
    ("value", "status"),
    [
        *[(value, 200) for value in (b"Bearer one", b"bearer two")],
        *[(value, 401) for value in (b"Bearer on", b"Bearer ", b"Basic one", b"Bearer \xe9", b"")],
    ],
)
def test_keys(value, status):
    reply = get({"authorization": value}, keys=["one", "two"])
    assert reply.status_code == status
    assert status == 200 or reply.json()["error"]["code"] == "invalid_api_key"
    assert get({"authorization": value}, "/health", keys=["one"]).status_code == 200


@pytest.fixture
def serve(path, contents, monkeypatch):
    """Runs the command up to where it would listen, load and serve. Returns the guard's keys."""
    served = []
    monkeypatch.delenv("CPUOPS_API_KEY", raising=False)
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: socket.socket())
    monkeypatch.setattr(command, "_text_app", lambda *_: served.append("loaded"))
    monkeypatch.setattr(serving, "serve", lambda *arguments: served.append(arguments[-1]))

    def serve(*arguments):
        served.clear()
        status = main(["serve", str(contents.write(path)), *arguments])
        assert status == (0 if served else 1)
        return served and served[-1]

    return serve


def test_an_open_address_needs_a_key(serve, capsys, monkeypatch):
    for host in ("0.0.0.0", "0", "::", "192.0.2.1"):
        assert not serve("--host", host)
        assert "needs --api-key or CPUOPS_API_KEY" in capsys.readouterr().err
    monkeypatch.setenv("CPUOPS_API_KEY", "e")
    assert serve("--host", "0.0.0.0") == ["e"]
    assert serve("--host", "0.0.0.0", "--api-key", "a", "--api-key", "b") == ["a", "b"]


def test_bad_keys_and_names(serve, capsys, monkeypatch):
    assert not serve("--api-key", "") and "--api-key must be" in capsys.readouterr().err
    monkeypatch.setenv("CPUOPS_API_KEY", "")
    assert not serve() and "CPUOPS_API_KEY must be" in capsys.readouterr().err
    for name in ("http://a.test", "a.test:80", "*"):
        with pytest.raises(SystemExit):
            serve("--allow-host", name)
        assert "no scheme, port or wildcard" in capsys.readouterr().err
