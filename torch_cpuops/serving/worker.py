"""The thread that runs the engine. It never waits for a client."""

import asyncio
import queue
import sys
import threading
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from ..runtime import Engine, Request
from .choice import Choice, Delta

# Seconds. Each write takes a core from a step, so the tokens of quicker steps go out together.
WRITING_INTERVAL = 0.025


@dataclass(eq=False)
class _Reader:
    loop: asyncio.AbstractEventLoop
    has_news: asyncio.Event
    is_streamed: bool


class Worker:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._orders: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._open: dict[Request, tuple[Choice, _Reader]] = {}
        self._due: set[_Reader] = set()
        self._woken = 0.0
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    async def answer(
        self, choices: list[Choice], is_streamed: bool
    ) -> AsyncGenerator[list[tuple[int, Delta]], None]:
        """The deltas since it last gave any, with their choices' indices. Closing it cancels."""
        reader = _Reader(asyncio.get_running_loop(), asyncio.Event(), is_streamed)
        self._orders.put(partial(self._add, choices, reader))
        left = len(choices)
        try:
            while left:
                await reader.has_news.wait()
                reader.has_news.clear()
                news = [
                    (index, choice.news.popleft())
                    for index, choice in enumerate(choices)
                    for _ in range(len(choice.news))
                ]
                for index, delta in news:
                    if delta.finish == "error":
                        raise choices[index].request.error or AssertionError
                    left -= delta.finish is not None
                yield news
        finally:
            if left:
                self._orders.put(partial(self._cancel, choices))

    def close(self) -> None:
        self._orders.put(None)
        self._thread.join()

    def _run(self) -> None:
        while True:
            try:
                while not (self._open and self._orders.empty()):
                    if (order := self._orders.get()) is None:
                        return
                    order()
                    del order  # and its answers, while it waits
                self._step()
            except Exception as error:  # a bug, which must leave no client waiting
                for request in list(self._open):
                    request.finish, request.error = "error", error
                    self._end(request)
                self._wake()

    def _add(self, choices: list[Choice], reader: _Reader) -> None:
        self._wake()  # since steps with a prompt are longer
        self._open |= {choice.request: (choice, reader) for choice in choices}
        for choice in choices:
            self._engine.add(choice.request)

    def _cancel(self, choices: list[Choice]) -> None:
        for choice in choices:
            if choice.request in self._open:
                self._end(choice.request)
        self._wake()

    def _step(self) -> None:
        for request in self._engine.step():
            self._end(request)
        if self._due or time.monotonic() >= self._woken + WRITING_INTERVAL:
            self._wake()

    def _end(self, request: Request) -> None:
        choice, reader = self._open.pop(request)
        try:
            self._engine.remove(request)
            choice.end()
        except Exception as error:
            request.error = error
            choice.end()
        self._due.add(reader)
        prompt, answer = len(request.prompt), len(request.tokens)
        line = f"prompt: {prompt} tokens, {request.reused} reused; answer: {answer} tokens\n"
        with suppress(OSError):  # Nobody reads the log any more, which is no reason to fail.
            sys.stderr.write(line)

    def _wake(self) -> None:
        """Once for all readers, since the event loop takes its time from the next step."""
        self._due.update(x for choice, x in self._open.values() if x.is_streamed and choice.news)
        if readers := list(self._due):
            self._woken = time.monotonic()
            self._due.clear()
            readers[0].loop.call_soon_threadsafe(_notify, readers)


def _notify(readers: list[_Reader]) -> None:
    for reader in readers:
        reader.has_news.set()
