"""A `torch-cpuops serve` process on a free loopback port, and the `openai` client for it."""

import queue
import re
import subprocess
import sys
import threading
from typing import NamedTuple

import openai

from tests.support import ROOT

KEY = "secret"
PATIENCE = 180  # seconds; it only turns a hang into a failure


class Turn(NamedTuple):
    prompt: int
    reused: int
    answer: int


class Server:
    def __init__(self, path, *flags):
        self.name, self._lines = str(path), queue.Queue()
        command = [sys.executable, "-m", "torch_cpuops", "serve", path, "--port", 0, *flags]
        self.process = subprocess.Popen(
            list(map(str, command)),
            cwd=ROOT,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def __enter__(self):
        try:
            self.greeting = self._wait_for(r"serving .* at (\S+)/v1 .*")
        except BaseException:
            self.process.kill()
            raise
        self.http = openai.DefaultHttpxClient(
            base_url=self.greeting[1],
            trust_env=False,
            timeout=PATIENCE,
            headers={"authorization": f"Bearer {KEY}"},
        )
        self.client = openai.OpenAI(
            base_url=f"{self.greeting[1]}/v1", api_key=KEY, max_retries=0, http_client=self.http
        )
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        self.client.close()

    def _read(self):
        with self.process.stderr as lines:
            for line in lines:
                self._lines.put(line)
        self._lines.put(None)

    def _wait_for(self, pattern):
        skipped = []
        while (line := self._lines.get(timeout=PATIENCE)) is not None:
            if match := re.search(pattern, line):
                return match
            skipped.append(line)
        raise AssertionError(f"the server ended: {''.join(skipped)}")

    def turn(self, prompt_length):
        """The next line of the log that is about a prompt whose length matches."""
        line = rf"prompt: ({prompt_length}) tokens, (\d+) reused; answer: (\d+) tokens"
        return Turn(*map(int, self._wait_for(line).groups()))

    def rest_of_log(self):
        """Returns once no process holds the server's stderr."""
        return "".join(iter(lambda: self._lines.get(timeout=PATIENCE), None))
