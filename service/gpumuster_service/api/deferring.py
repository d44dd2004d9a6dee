"""Answers a long request with 202 and a place at which its reply can be fetched, if its client prefers that.

A proxy hangs up on a request that is silent for long, and HTTP has nothing to send before the status is known. The
route goes on as if its client were still waiting, and its reply goes to whichever request asks for it.
"""

import asyncio
import re
import secrets

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gpumuster_core import limits
from gpumuster_core.errors import ForbiddenError, UnavailableError
from gpumuster_service.api.problems import problem_response
from gpumuster_service.tasks import Changes, in_background

_REPLIES = "/v1/replies/"

DOCUMENTED = {
    _REPLIES + "{reply}": {
        "get": {
            "tags": ["server"],
            "operationId": "fetch_reply",
            "description": 'The reply to a request with "Prefer: respond-async", for the user who sent that. It has '
            "that request's own status and body, and is sent once.",
            "parameters": [{"name": "reply", "in": "path", "required": True, "schema": {"type": "string"}}],
            "responses": {
                "202": {"description": "It is not ready yet. Ask again.", "content": {"application/json": {}}},
                "default": {"description": "The reply, or 410 if the service no longer has it."},
            },
        }
    }
}
"""For the OpenAPI document, since this route is answered before FastAPI's are looked at."""


class Deferring:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._deferred: dict[str, _Reply] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
        elif scope["method"] == "GET" and scope["path"].startswith(_REPLIES):
            await self._fetch(scope, receive, send)
        elif re.search(r"\brespond-async\b", ",".join(Headers(scope=scope).getlist("Prefer"))):
            await self._begin(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    async def _begin(self, scope: Scope, receive: Receive, send: Send) -> None:
        reply = _Reply(self._app, scope, receive, send)
        await reply.changes.until(lambda: reply.has_begun, limits.QUIET_SECONDS)
        await reply.changes.until(lambda: reply.has_begun or reply.has_body)  # An answer would cut an upload short.
        if reply.has_begun:
            await reply.route
            return
        location = _REPLIES + secrets.token_hex(16)
        reply.detach()
        self._deferred[location] = reply
        in_background(self._drop_if_unfetched(location, reply))
        await _not_yet(location)(scope, receive, send)

    async def _fetch(self, scope: Scope, receive: Receive, send: Send) -> None:
        """A reply is sent once. So it must not go to a request that has been given up, or replaced by a later one."""
        location, request = scope["path"], Request(scope, receive)
        reply = self._deferred.get(location)
        if reply and reply.caller != scope.get("caller"):
            refusal = ForbiddenError("This reply is to another user's request.")
            await problem_response(refusal)(scope, receive, send)
            return
        if reply:
            reply.latest_fetch = request
            await request.body()  # Only after it can a hang-up be seen.
            await reply.changes.until(lambda: reply.has_begun, limits.QUIET_SECONDS)
        is_waiting = not await request.is_disconnected()
        if not reply or location not in self._deferred:
            await problem_response(_lost(), 410)(scope, receive, send)
        elif reply.has_begun and is_waiting and reply.latest_fetch is request:
            del self._deferred[location]
            await reply.deliver(receive, send)
        else:
            await _not_yet(location)(scope, receive, send)

    async def _drop_if_unfetched(self, location: str, reply: "_Reply") -> None:
        await reply.changes.until(lambda: reply.has_begun)
        await reply.changes.until(lambda: location not in self._deferred, limits.REPLY_SECONDS)
        if self._deferred.pop(location, None):
            await reply.deliver(_hung_up, _discard)


class _Reply:
    """A route at work. While no request is attached, whatever it sends or receives waits for one."""

    def __init__(self, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        self.caller = scope.get("caller")
        self.changes = Changes()
        self.has_body = headers.get("Content-Length", "0") == "0" and "Transfer-Encoding" not in headers
        self.has_begun = False  # The route has its status ready, or has failed.
        self.latest_fetch: Request | None = None
        self._request: tuple[Receive, Send] | None = (receive, send)
        self.route = asyncio.create_task(self._run(app, scope))

    def detach(self) -> None:
        self._request = None

    async def deliver(self, receive: Receive, send: Send) -> None:
        self._request = receive, send
        self.changes.announce()
        await self.route

    async def _run(self, app: ASGIApp, scope: Scope) -> None:
        try:
            await app(scope, self._receive, self._send)
        finally:
            self._note_beginning()

    async def _receive(self) -> Message:
        request = await self._attached()
        receive, _ = request
        message = await receive()
        if message["type"] == "http.disconnect" and request is not self._request:  # It has ended with our 202.
            return await self._receive()
        if not message.get("more_body"):
            self.has_body = True
            self.changes.announce()
        return message

    async def _send(self, message: Message) -> None:
        self._note_beginning()
        _, send = await self._attached()
        await send(message)

    async def _attached(self) -> tuple[Receive, Send]:
        await self.changes.until(lambda: self._request)
        assert self._request
        return self._request

    def _note_beginning(self) -> None:
        self.has_begun = True
        self.changes.announce()


def _not_yet(location: str) -> ASGIApp:
    headers = {"Location": location, "Preference-Applied": "respond-async", "Cache-Control": "no-store"}
    return JSONResponse({"location": location}, 202, headers)


def _lost() -> UnavailableError:
    return UnavailableError(
        "The service no longer has the reply to this request, which may have been carried out. Either the service has "
        f"been started again, or it has sent the reply already, or nobody asked for it for {limits.REPLY_SECONDS:g} s. "
        "Look at what has happened before you repeat the request."
    )


async def _hung_up() -> Message:
    return {"type": "http.disconnect"}


async def _discard(message: Message) -> None:
    """Stands for a client that has gone."""
