"""`serve` as a process: its flags, its log and its end. `tests/serving` has its answers."""

import os
import re
import signal
import socket
import sys
from pathlib import Path

import openai
import pytest

from tests.serving.served import LETTERS, user
from torch_cpuops.commands.cli import main

from .server import KEY, Server


@pytest.fixture
def file(contents, path):
    return contents.write(path)


def test_its_flags_its_log_and_ctrl_c_in_the_middle_of_an_answer(file):
    guard = ["--api-key", KEY, "--api-key", "another", "--allow-host", "mine.test"]
    with Server(
        file, "-t", 1, "-n", 5, "--seed", 1, "--parallel", 2, "--queue", 1, *guard
    ) as server:
        assert re.search(r"at http://127\.0\.0\.1:\d+/v1 on 1 threads", server.greeting[0])
        assert server.http.get("/v1/models", headers={"host": "mine.test"}).status_code == 200
        assert server.client.with_options(api_key="another").models.list().data
        with pytest.raises(openai.AuthenticationError, match="key is missing or wrong"):
            server.client.with_options(api_key="wrong").models.list()

        def ask(**fields):
            fields |= {"model": server.name, "messages": user("hi " * 20), "logit_bias": LETTERS}
            return server.client.chat.completions.create(**fields)

        first, second = ask(temperature=50), ask(temperature=50)
        assert first.choices == second.choices
        length, reused = first.usage.prompt_tokens, second.usage.prompt_tokens_details.cached_tokens
        assert [server.turn(length), server.turn(length)] == [(length, 0, 5), (length, reused, 5)]
        with pytest.raises(openai.BadRequestError, match="4 answers; the server has places for 3"):
            ask(n=4)
        with ask(stream=True, max_tokens=1000) as chunks:
            next(chunks)
            os.killpg(server.process.pid, signal.SIGINT)
            assert "Traceback" not in server.rest_of_log()
        assert server.process.wait() == 128 + signal.SIGINT
        with pytest.raises(ProcessLookupError):
            os.killpg(server.process.pid, 0)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_is_flat_over_500_requests(file):
    def resident_after(indices):
        for index in indices:
            text = f"{index} " * (10 + index % 20)
            fields = {"stop": f"{index}", "max_tokens": 3, "stream": bool(index % 2)}
            route, fields = "completions", fields | {"prompt": text}
            if index % 5 < 2:
                json = {"type": "json_object"} if index % 5 else None
                route = "chat/completions"
                fields |= {"messages": user(fields.pop("prompt")), "response_format": json}
            server.http.post(f"/v1/{route}", json=fields).raise_for_status()
        pages = Path(f"/proc/{server.process.pid}/statm").read_text().split()[1]
        return int(pages) * os.sysconf("SC_PAGE_SIZE")

    with Server(file, "-t", 1, "--prefix-cache", 4) as server:
        full = resident_after(range(100))  # The prefix cache is, by then.
        growth = resident_after(range(100, 600)) - full
        server.process.terminate()
        assert "Traceback" not in server.rest_of_log()
        assert server.process.wait() == 128 + signal.SIGTERM
    assert growth < 4 << 20  # 8 KiB a request; one token's keys and values take 1 KiB


def test_a_busy_port_is_one_line(file, capsys):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        assert main(["serve", str(file), "--port", str(port)]) == 1
    line = rf"torch-cpuops: cannot listen on 127.0.0.1, port {port}: .*in use\n"
    assert re.fullmatch(line, capsys.readouterr().err)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--port", "65536"], "--port is 65536"),
        (["--host", ""], "--host is empty"),
        (["--host", "a" * 99], "cannot listen on"),
        (["--prefix-cache", "-1"], "--prefix-cache is -1"),
        (["--queue", "-1"], "--queue is -1"),
        (["--parallel", "0"], "--parallel is 0"),
        (["--template-option", "tokenize=true"], "cannot be a template option"),
    ],
)
def test_a_bad_flag(file, capsys, flags, message):
    assert main(["serve", str(file), "--port", "0", *flags]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("package", ["fastapi", "llguidance"])
def test_a_missing_extra_is_named(file, capsys, monkeypatch, package):
    monkeypatch.setitem(sys.modules, package, None)
    for name in [name for name in sys.modules if name.startswith("torch_cpuops.serving")]:
        monkeypatch.delitem(sys.modules, name)
    assert main(["serve", str(file)]) == 1
    assert re.fullmatch(f".*its `serve` extra .*{package}.*\n", capsys.readouterr().err)
