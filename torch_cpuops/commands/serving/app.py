"""Runs transformers' web application, with only the routes for text and with limits."""

import multiprocessing
import os
import socket
import sys
from types import FrameType
from typing import Any

import torch
import uvicorn
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.responses import JSONResponse
from transformers.cli.serving.model_manager import ModelManager
from transformers.cli.serving.server import build_server
from transformers.cli.serving.utils import freeze_garbage_collector

from ..._core.text import one_line
from .guard import Guard
from .handlers import Chat, Completions, Responses

MOST_BODY_BYTES = 8 << 20
MOST_CONNECTIONS = 256
_ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/models", "/health")


class _Server(uvicorn.Server):
    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Ends at once: uvicorn would wait for every queued answer, and nothing needs saving."""
        for template in multiprocessing.active_children():
            template.kill()
        os._exit(128 + sig)


async def _refusal(_request: object, error: Exception) -> JSONResponse:
    """In OpenAI's form. Its client would show only the status of transformers' own."""
    message = one_line(str(getattr(error, "detail", error)), limit=1000)
    body = {"error": {"message": message, "type": "invalid_request_error"}}
    return JSONResponse(body, getattr(error, "status_code", 400))


def serve(
    manager: ModelManager,
    listener: socket.socket,
    settings: dict[str, Any],
    template_options: dict[str, Any],
    hosts: list[str],
    keys: list[str],
) -> None:
    """Runs until a signal ends the process. `settings` are for a request that omits them."""
    handlers: list[Any] = [
        kind(manager, settings, template_options) for kind in (Chat, Completions, Responses)
    ]
    app = build_server(manager, *handlers, *[None] * 2)  # no transcription and no decisions
    app.router.routes[:] = [route for route in app.routes if getattr(route, "path", "") in _ROUTES]
    # Innermost, because transformers' own middleware reads the body in a task that would
    # swallow the refusal.
    app.user_middleware.append(Middleware(RequestBodyLimitMiddleware, MOST_BODY_BYTES))
    for kind in (ValueError, HTTPException):
        app.add_exception_handler(kind, _refusal)
    guarded = Guard(app, hosts, keys)
    config = uvicorn.Config(guarded, log_level="warning", limit_concurrency=MOST_CONNECTIONS + 1)
    freeze_garbage_collector()

    host, port = listener.getsockname()[:2]
    address = f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"
    line = f"serving {manager.force_model} at {address} on {torch.get_num_threads()} threads"
    print(one_line(line, limit=None), file=sys.stderr)
    _Server(config).run([listener])
