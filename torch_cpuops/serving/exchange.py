"""One request's course over HTTP: its body, its places in the queue, and its client's leaving."""

import asyncio
import json
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Executor
from contextlib import aclosing, contextmanager
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from .choice import Delta
from .errors import Refusal, as_refusal
from .reply import Reply

MOST_BODY_BYTES = 8 << 20
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
]


class Places:
    """For the answers that run or wait. Only the event loop takes them."""

    def __init__(self, most: int) -> None:
        self.most, self.taken = most, 0

    @contextmanager
    def take(self, count: int) -> Iterator[None]:
        if self.taken + count > self.most:
            message = f"the server's {self.most} places for answers are taken: try again"
            raise Refusal(429, message, "queue_full")
        self.taken += count
        try:
            yield
        finally:
            self.taken -= count


class Exchange(Response):
    """Gives `respond` the body, and cancels it as soon as the client leaves."""

    def __init__(self, respond: Callable[[bytes, Send], Coroutine[Any, Any, None]]) -> None:
        super().__init__()
        self._respond = respond

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            work = asyncio.create_task(self._respond(await _body(Request(scope, receive)), send))
            leaving = asyncio.ensure_future(receive())
            leaving.add_done_callback(lambda _: work.cancel())
            try:
                await work
            finally:
                leaving.cancel()
        except (ClientDisconnect, asyncio.CancelledError):
            pass
        except Exception as error:
            await as_refusal(error).response()(scope, receive, send)


async def _body(request: Request) -> bytes:
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > MOST_BODY_BYTES:
            raise Refusal(413, f"the body is larger than the limit of {MOST_BODY_BYTES >> 20} MiB")
    return bytes(body)


async def answer(
    read: Callable[[], Reply], key: str, places: Places, threads: Executor, send: Send
) -> None:
    """Whatever grows with the request runs on `threads`, so that streams go on meanwhile."""
    run = asyncio.get_running_loop().run_in_executor
    with places.take(1):
        reply = await run(threads, read)
        if reply.count > places.most:
            most = f"the server has places for {places.most}"
            raise ValueError(f"the request asks for {reply.count} answers; {most}")
        with places.take(reply.count - 1):
            await run(threads, reply.prepare, key)
            if reply.fields.stream:
                return await _stream(reply, send)
            deltas: list[list[Delta]] = [[] for _ in reply.choices]
            async with aclosing(reply.model.worker.answer(reply.choices, False)) as batches:
                async for news in batches:
                    for index, delta in news:
                        deltas[index].append(delta)
            return await send_json(await run(threads, reply.whole, deltas), send)


async def send_json(value: dict[str, Any], send: Send) -> None:
    body = json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace")
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": body})


async def _stream(reply: Reply, send: Send) -> None:
    async def write(text: str, more_body: bool = True) -> None:
        if text:
            await send(
                {"type": "http.response.body", "body": text.encode(), "more_body": more_body}
            )

    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    await write(reply.opening())
    try:
        async with aclosing(reply.model.worker.answer(reply.choices, True)) as batches:
            async for news in batches:
                await write("".join([reply.events(*each) for each in news]))
        last = reply.closing()
    except Exception as error:
        last = reply.failure(as_refusal(error))
    await write(last, more_body=False)
