"""Stands before every route: it checks the token, where a request comes from and is meant for, and its size."""

import asyncio
import ipaddress
import re
import socket
import time
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gpumuster_core import codec, limits
from gpumuster_core.errors import AuthError, Error, ForbiddenError, UnavailableError
from gpumuster_core.wire.frames import MEDIA_TYPE
from gpumuster_service.api.callers import Caller, Callers
from gpumuster_service.api.common import too_large
from gpumuster_service.api.problems import problem_response
from gpumuster_service.api.server import OPEN
from gpumuster_service.team.users import USER_TOKEN_PREFIX
from gpumuster_service.telemetry import metrics

_FRAME_ROUTES = re.compile(r"/v1/groups/[^/]+/(runs|collectives)|/v1/jobs")
_RELAY_ROUTE = re.compile(r"/v1/groups/[^/]+/relay/(nodes|ranks)/\d+")
_QUICK_BYTES = 1 << 16  # More JSON than this is checked off the event loop.


def bearer(headers: Headers) -> bytes:
    scheme, _, credential = headers.get("Authorization", "").partition(" ")
    return credential.strip().encode("latin-1") if scheme.lower() == "bearer" else b""


class Guard:
    """It leaves who is asking in the request's scope, under "caller"."""

    def __init__(self, app: ASGIApp, callers: Callers, hosts: Iterable[str]) -> None:
        self._app = app
        self._callers = callers
        self._hosts = {name.strip().lower() for name in ("localhost", socket.gethostname(), *hosts)}

    def has_token(self, headers: Headers) -> bool:
        return self._callers.identify(bearer(headers)) is not None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)  # The relay checks a pass of its own.
        headers, began = MutableHeaders(scope=scope), time.monotonic()
        if headers.get("Content-Type", "application/x-www-form-urlencoded") == "application/x-www-form-urlencoded":
            headers["Content-Type"] = "application/json"  # What `curl -d` sends when it is not told the type.
        body: list[Message] = []
        try:
            if _RELAY_ROUTE.fullmatch(scope["path"]):  # Its pass is no token, and a 401 would mean "released".
                return await problem_response(_not_upgraded(), 426)(scope, receive, send)
            if scope["path"] not in OPEN:
                self._identify(headers)
                await self._check_sites(headers)
                announced = int(headers.get("Content-Length", 0))
                if _takes_a_frame(scope, headers):  # The route reads it, so that it is in memory only once.
                    if announced > limits.FRAME_BYTES:
                        raise too_large(limits.FRAME_BYTES)
                elif scope["method"] != "PUT":  # A tensor's file goes to disk as it arrives, under a limit of its own.
                    body = await _read_json(receive, announced)
                scope["caller"] = self._identify(headers)  # Again, since the body may have taken any time.
        except Error as error:
            return await problem_response(error)(scope, receive, send)

        async def replay() -> Message:
            return body.pop() if body else await receive()

        async def timed(message: Message) -> None:
            await send(message)
            route = scope.get("route")
            if message["type"] == "http.response.start" and route:
                known = scope["method"] if scope["method"] in route.methods else "other"
                metrics.requests.labels(known, route.name, message["status"]).observe(time.monotonic() - began)

        if scope["method"] == "GET" and "caller" in scope and not scope["caller"].is_admin:
            return await self._until_revoked(bearer(headers), scope, replay, timed)
        return await self._app(scope, replay, timed)

    def _identify(self, headers: Headers) -> Caller:
        caller = self._callers.identify(bearer(headers))
        if caller is None:
            raise _refusal(bearer(headers))
        return caller

    async def _until_revoked(self, token: bytes, scope: Scope, receive: Receive, send: Send) -> None:
        """Streams and long waits end with their token. Other methods change things, and are not cut off half done."""
        last: Message | None = None
        is_revoked = False

        async def noting(message: Message) -> None:
            nonlocal last
            if not is_revoked:  # A deferred route runs in a task of its own, and goes on.
                last = message
                await send(message)

        route = asyncio.ensure_future(self._app(scope, receive, noting))
        revocation = asyncio.ensure_future(self._callers.await_end_of(token))
        try:
            await asyncio.wait([route, revocation], return_when=asyncio.FIRST_COMPLETED)
            if route.done():
                route.result()
                return
            is_revoked = True
        finally:
            route.cancel()
            revocation.cancel()
        if last is None:
            await problem_response(_refusal(token))(scope, receive, send)
        elif last["type"] == "http.response.start" or last.get("more_body"):
            with suppress(RuntimeError):  # It is shorter than it was said to be, and the connection is closed.
                await send({"type": "http.response.body"})

    async def _check_sites(self, headers: Headers) -> None:
        """A web page elsewhere can point a name of its own at this machine, but it cannot do that with an address."""
        host, origin = headers.get("Host", "localhost").lower(), headers.get("Origin")
        if origin and not _is_own_page(origin.lower(), host, headers.get("Sec-Fetch-Site")):
            raise ForbiddenError(
                f"Requests from pages at {origin!r:.100} are not taken by the server at {host!r:.100}. Use the "
                "server's own page. A proxy in front must pass Host on with its port, which in nginx is $http_host."
            )
        name = _name_in(f"//{host}")
        if not (self._hosts & {name, "*"} or _is_address(name) or name == await asyncio.to_thread(_full_name)):
            raise ForbiddenError(
                f"This server does not go by the name {name!r:.100}. Use its address, or add the name to "
                "--allowed-hosts."
            )


def _refusal(token: bytes) -> AuthError:
    if token.startswith(USER_TOKEN_PREFIX.encode()):
        return AuthError("The token is wrong, or has been revoked. Ask the administrator for a new one.")
    if re.fullmatch(rb"g-\w+\.\w{64}", token):
        return AuthError("The token is that of a group which has ended, or is on another cluster. Pass your own.")
    fault = "The token is wrong." if token else "There is no token."
    source = 'Users get theirs from the administrator, and "gpumuster serve" says which file holds its own.'
    return AuthError(f'{fault} Send "Authorization: Bearer TOKEN". {source}')


def _is_own_page(origin: str, host: str, fetch_site: str | None) -> bool:
    """A proxy may have dropped the port from `host`. Then only the browser can tell our page from one on another port.

    It does so in Sec-Fetch-Site, which no page can set.
    """
    site = origin.partition("://")[2]
    return site == host or (fetch_site == "same-origin" and re.sub(r":\d+$", "", site) == host)


def _not_upgraded() -> Error:
    return UnavailableError(
        "The relay is a WebSocket, but this request has reached the service as plain HTTP. A proxy in front must use "
        "HTTP/1.1, and pass the Upgrade and Connection headers on. docs/reverse-proxy.md shows how."
    )


def _name_in(url: str) -> str:
    with suppress(ValueError):
        return urlsplit(url).hostname or ""
    return ""


def _is_address(name: str) -> bool:
    with suppress(ValueError):
        return bool(ipaddress.ip_address(name))
    return False


@cache
def _full_name() -> str:
    return socket.getfqdn().lower()


def _takes_a_frame(scope: Scope, headers: Headers) -> bool:
    is_frame = scope["method"] == "POST" and headers["Content-Type"] == MEDIA_TYPE
    return is_frame and bool(_FRAME_ROUTES.fullmatch(scope["path"]))


async def _read_json(receive: Receive, announced: int) -> list[Message]:
    """The messages of a body, last first."""
    messages: list[Message] = []
    size = 0
    while max(size, announced) <= limits.JSON_BYTES:
        if messages and not messages[-1].get("more_body"):
            body = b"".join(message.get("body", b"") for message in messages)
            if size > _QUICK_BYTES:
                await asyncio.to_thread(codec.check_depth, body)
            else:
                codec.check_depth(body)
            return messages[::-1]
        messages.append(await receive())
        size += len(messages[-1].get("body", b""))
    raise too_large(limits.JSON_BYTES)
