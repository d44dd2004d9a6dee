"""Stands before every route: it checks the token and the size of the body."""

import hmac

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gpumuster_core import limits, text
from gpumuster_core.errors import AuthError, Error, LimitError
from gpumuster_core.wire.frames import MEDIA_TYPE
from gpumuster_service.api.problems import problem_response

_OPEN = {"/healthz"}


def bearer(headers: Headers) -> bytes:
    scheme, _, credential = headers.get("Authorization", "").partition(" ")
    return credential.strip().encode("latin-1") if scheme.lower() == "bearer" else b""


class Guard:
    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app = app
        self._token = token.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)  # The relay checks a pass of its own.
        headers = MutableHeaders(scope=scope)
        if scope["path"] not in _OPEN and not hmac.compare_digest(given := bearer(headers), self._token):
            fault = "The token is wrong." if given else "There is no token."
            remedy = 'Send "Authorization: Bearer TOKEN". "gpumuster serve" says which file holds it.'
            return await problem_response(AuthError(f"{fault} {remedy}"))(scope, receive, send)
        if headers.get("Content-Type", "application/x-www-form-urlencoded") == "application/x-www-form-urlencoded":
            headers["Content-Type"] = "application/json"  # What `curl -d` sends when it is not told the type.
        # A tensor's file goes to disk as it arrives, and its route sets the limit.
        most = limits.FRAME_BYTES if headers["Content-Type"] == MEDIA_TYPE else limits.JSON_BYTES
        if scope["method"] == "PUT":
            return await self._app(scope, receive, send)
        try:
            body = await _read(receive, int(headers.get("Content-Length", 0)), most)
        except Error as error:
            return await problem_response(error)(scope, receive, send)

        async def replay() -> Message:
            return body.pop() if body else await receive()

        return await self._app(scope, replay, send)


def too_large(most: int) -> LimitError:
    return LimitError(f"The request is over the limit of {text.size(most)}. Send less at once, or a binary format.")


async def _read(receive: Receive, announced: int, most: int) -> list[Message]:
    """The messages of a body, last first."""
    messages: list[Message] = []
    size = 0
    while max(size, announced) <= most:
        if messages and not messages[-1].get("more_body"):
            return messages[::-1]
        messages.append(await receive())
        size += len(messages[-1].get("body", b""))
    raise too_large(most)
