"""Bounds what connections may cost before they have shown the token. uvicorn alone would wait for them for ever."""

import asyncio
from collections.abc import Callable
from typing import Any

from starlette.datastructures import Headers
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from gpumuster_core import limits


def limiting_protocol(has_token: Callable[[Headers], bool]) -> type[asyncio.Protocol]:
    unauthenticated: dict[Any, asyncio.TimerHandle] = {}

    class Protocol(HttpToolsProtocol):
        _head_bytes: int | None = 0  # None while a body is arriving.

        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            super().connection_made(transport)
            if (
                len(unauthenticated) >= limits.UNAUTHENTICATED_CONNECTIONS
            ):  # The oldest makes room, so that a real client always gets in.
                next(iter(unauthenticated)).hang_up()
            unauthenticated[self] = self.loop.call_later(limits.HANDSHAKE_SECONDS, self.hang_up)

        def data_received(self, data: bytes) -> None:
            """The parser never gets more of a request's head than the limit, however much has arrived at once."""
            while data and not self.transport.is_closing():
                if self._head_bytes is None:
                    super().data_received(data)
                    return
                room = limits.HEADER_BYTES - self._head_bytes
                if room <= 0:
                    self.send_400_response("The request's headers are too long.")
                    return
                part, data = data[:room], data[room:]
                self._head_bytes += len(part)
                super().data_received(part)

        def on_headers_complete(self) -> None:
            self._head_bytes = None
            if self._should_upgrade() or has_token(Headers(raw=self.headers)):  # The relay checks its pass at once.
                self._forget()
            super().on_headers_complete()

        def on_message_complete(self) -> None:
            self._head_bytes = 0
            super().on_message_complete()

        def connection_lost(self, exc: Exception | None) -> None:
            self._forget()
            super().connection_lost(exc)

        def hang_up(self) -> None:
            self._forget()
            self.transport.abort()

        def _forget(self) -> None:
            if self in unauthenticated:
                unauthenticated.pop(self).cancel()

    return Protocol
