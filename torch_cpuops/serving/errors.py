"""Errors in the shape of OpenAI's."""

import traceback
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, Response

from .._core.text import one_line

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


@dataclass(eq=False)
class Refusal(Exception):
    status: int
    message: str
    code: str | None = None
    param: str | None = None

    def body(self) -> dict[str, Any]:
        kind = "rate_limit_error" if self.status == 429 else "invalid_request_error"
        kind = "server_error" if self.status >= 500 else kind
        message = one_line(" ".join(self.message.split()), limit=1000)
        param = self.param and one_line(self.param)
        return {"error": {"message": message, "type": kind, "param": param, "code": self.code}}

    def response(self) -> Response:
        return JSONResponse(self.body(), self.status, _HEADERS.get(self.status))


def as_refusal(error: Exception) -> Refusal:
    """A ValueError is the request's fault. Any other is the server's, and goes to the log."""
    if isinstance(error, Refusal):
        return error
    if isinstance(error, HTTPException):
        return Refusal(error.status_code, error.detail)
    if isinstance(error, ValueError):
        return Refusal(400, str(error))
    with suppress(OSError):
        traceback.print_exception(error)
    return Refusal(500, f"the server failed with a {type(error).__name__}, which its log shows")
