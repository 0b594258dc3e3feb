"""Starts `torch-cpuops serve`, and streams from it with a client that takes little of its cores."""

import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from http.client import HTTPConnection
from pathlib import Path
from typing import Any


@dataclass
class Answer:
    text: str = ""
    times: list[float] = field(default_factory=list)  # of its pieces
    tokens: int = 0  # once it has ended

    @property
    def rate(self) -> float:
        """Tokens a second, after the first."""
        return (self.tokens - 1) / (self.times[-1] - self.times[0])


@dataclass
class Server:
    model: str
    port: int
    pid: int

    def ask(self, leaves: Callable[[Answer], object] = lambda _: False, **fields: Any) -> Answer:
        """Greedily, unless the fields say otherwise. It hangs up once `leaves` is true."""
        path = "/v1/chat/completions" if "messages" in fields else "/v1/completions"
        body = {"model": self.model, "temperature": 0, "stream": True} | fields
        body["stream_options"], answer = {"include_usage": True}, Answer()
        with closing(HTTPConnection("127.0.0.1", self.port, timeout=600)) as connection:
            connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
            with connection.getresponse() as response:
                if response.status != 200:
                    raise RuntimeError(f"the server gave {response.status}: {response.read()!r}")
                for line in response:
                    if line.startswith(b"data: {"):
                        _note(answer, json.loads(line[6:]))
                        if leaves(answer):
                            return answer
        if not answer.tokens:
            raise RuntimeError(f"a stream broke off after {answer.text!r}")
        return answer

    def resident_bytes(self) -> int:
        status = Path(f"/proc/{self.pid}/status").read_text()
        return 1024 * int(re.findall(r"VmRSS:\s+(\d+)", status)[0])


def _note(answer: Answer, event: dict[str, Any]) -> None:
    for choice in event["choices"]:
        if text := choice.get("text") or choice.get("delta", {}).get("content"):
            answer.text += text
            answer.times.append(time.perf_counter())
    if event.get("usage"):
        answer.tokens = event["usage"]["completion_tokens"]


@contextmanager
def serving(path: Path, *flags: str) -> Iterator[Server]:
    """It keeps no prefixes unless the flags say so, so that every round computes its prompts."""
    command = [sys.executable, "-m", "torch_cpuops", "serve", str(path), "--port=0"]
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen([*command, "--prefix-cache=0", *flags], stderr=log) as process,
    ):
        try:
            while not (found := re.search(r":(\d+)/v1", said := Path(log.name).read_text())):
                if process.poll() is not None:
                    raise RuntimeError(f"the server ended: {said}")
                time.sleep(0.1)
            server = Server(str(path), int(found[1]), process.pid)
            server.ask(prompt="Hello", max_tokens=4)
            yield server
        finally:
            process.terminate()
