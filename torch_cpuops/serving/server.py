"""Runs an application on uvicorn, and drops the connections that make no progress."""

import gc
import multiprocessing
import os
import socket
import sys
from collections.abc import Sequence
from types import FrameType
from typing import Any

import h11
import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from .guard import Guard

PATIENCE = 10.0  # seconds
_LEAST_PROGRESS = 1 << 16  # bytes of a request in that time
# A slow reader shows no progress until it has emptied much of the system's buffers.
READING_PATIENCE = 300.0


class _Connection(H11Protocol):
    """uvicorn itself waits for ever, both for a first request and for a client to read."""

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._received = self._answered = 0
        self._watch(None)

    def connection_lost(self, error: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(error)

    def data_received(self, data: bytes) -> None:
        self._received += len(data)
        super().data_received(data)

    def on_response_complete(self) -> None:
        self._answered += 1
        super().on_response_complete()

    def _watch(self, before: object) -> None:
        owed: object = None  # by the client
        if unread := self.transport.get_write_buffer_size():
            owed = unread
        elif self.conn.their_state in (h11.IDLE, h11.SEND_BODY):
            owed = self._answered, self._received // _LEAST_PROGRESS
        if owed is not None and owed == before:
            self.transport.abort()
        self._timer = self.loop.call_later(
            READING_PATIENCE if unread else PATIENCE, self._watch, owed
        )


class Server(uvicorn.Server):
    def __init__(self, app: ASGIApp, hosts: Sequence[str], keys: Sequence[str]) -> None:
        config = uvicorn.Config(
            Guard(app, hosts, keys),
            http=_Connection,
            ws="none",
            lifespan="off",
            log_level="warning",
            access_log=False,
            # Clients give up an idle connection after 5 s. Closing it then would race with them.
            timeout_keep_alive=60,
        )
        super().__init__(config)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Ends at once: uvicorn would wait for every queued answer, and nothing needs saving."""
        for template in multiprocessing.active_children():
            template.kill()
            template.join()
        os._exit(128 + sig)


def serve(app: ASGIApp, listener: socket.socket, hosts: Sequence[str], keys: Sequence[str]) -> None:
    """Runs until a signal ends the process."""
    gc.freeze()  # A full collection of the libraries' objects would pause every stream.
    # The engine gives up the interpreter's lock with each op, and then waits this long for a
    # thread that is reading a large request.
    sys.setswitchinterval(2e-4)
    Server(app, hosts, keys).run([listener])
