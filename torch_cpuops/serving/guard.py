"""Refuses requests from web pages, and those without a key, before the application sees them.

A page can post to a server on loopback, which its `Origin` shows. It can also point a name of its
own at the server and then read the answers, which the `Host` shows.
"""

import hmac
import ipaddress
import re
from collections.abc import Sequence

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from .._core.text import quoted
from .errors import Refusal

_AUTHORITY = r"(?:\[([0-9a-f:.]+)\]|([\w.-]+))(?::\d+)?"
_FORMS = {"Host": _AUTHORITY, "Origin": rf"[a-z][a-z0-9+.-]*://{_AUTHORITY}"}


def _is_loopback(name: str) -> bool:
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return name == "localhost"


class Guard:
    def __init__(self, app: ASGIApp, hosts: Sequence[str], keys: Sequence[str]) -> None:
        """Loopback and the address that a request came to need not be among `hosts`."""
        self._app = app
        self._hosts = {host.strip("[]").lower() for host in hosts}
        self._keys = [key.encode() for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = None if scope["type"] == "lifespan" else self._refusal(scope)
        await (refusal or self._app)(scope, receive, send)

    def _refusal(self, scope: Scope) -> Response | None:
        headers, hosts = Headers(scope=scope), {*self._hosts, scope["server"][0]}
        for header, form in _FORMS.items():
            for value in headers.getlist(header):
                found = re.fullmatch(form, value.lower())
                name = (found[1] or found[2]) if found else None
                if name is None or not (name in hosts or _is_loopback(name)):
                    message = f"the {header} {quoted(value)} is refused: --allow-host admits a name"
                    return Refusal(403, message, "host_not_allowed").response()
        if self._keys and scope["path"] != "/health" and not self._has_key(headers):
            message = "the API key is missing or wrong: send `Authorization: Bearer KEY`"
            return Refusal(401, message, "invalid_api_key").response()
        return None

    def _has_key(self, headers: Headers) -> bool:
        matches = [hmac.compare_digest(bearer(headers).encode(), key) for key in self._keys]
        return any(matches)


def bearer(headers: Headers) -> str:
    scheme, _, given = headers.get("authorization", "").partition(" ")
    return given.strip() if scheme.lower() == "bearer" else ""
