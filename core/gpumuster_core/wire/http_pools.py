"""The pools of HTTP connections that a client keeps to the service."""

import os
import ssl
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import httpx

from gpumuster_core import limits
from gpumuster_core.config import tls
from gpumuster_core.errors import Error, UnavailableError
from gpumuster_core.system.network import is_this_machine
from gpumuster_core.wire.frames import socket_options


class HttpPools:
    """Each process has one pool for its main thread, and one for all other threads.

    httpx does not survive Ctrl-C, or the cancelling of a run, at every place. It may leave its pool's lock held, or
    take a connection for idle that it has not reset, and then the next request hangs or fails. So a pool that was
    interrupted is never used again. Signals are handled on the main thread, whose pool no other thread is using.
    """

    def __init__(self, url: str, token: str, *, use_proxy: bool) -> None:
        self._url = url
        self._token = token
        self._use_proxy = use_proxy
        self._pools: dict[tuple[int, bool], httpx.Client] = {}
        self.closed = False

    @contextmanager
    def use(self) -> Iterator[httpx.Client]:
        if self.closed:
            raise UnavailableError(f"The connection to {self._url} has been closed.")
        key = os.getpid(), threading.current_thread() is threading.main_thread()
        pool = self._pools.get(key) or self._pools.setdefault(key, self._new_pool())
        try:
            yield pool
        except (httpx.HTTPError, Error):
            raise
        except BaseException:
            self._pools.pop(key, None)  # Closing it would need its lock. Its sockets close when it is collected.
            raise

    def close(self) -> None:
        self.closed = True
        for is_main in (True, False):
            if pool := self._pools.pop((os.getpid(), is_main), None):
                pool.close()

    def _new_pool(self) -> httpx.Client:
        terms: dict[str, Any] = {
            "limits": httpx.Limits(max_connections=None, keepalive_expiry=limits.KEEP_ALIVE_SECONDS / 2),
            "verify": self._trust or False,  # For http, loading certificates would only take time.
        }
        if self._is_direct:
            terms["transport"] = httpx.HTTPTransport(socket_options=socket_options(limits.SILENCE_SECONDS), **terms)
        return httpx.Client(headers={"Authorization": f"Bearer {self._token}"}, **terms)

    # These two are worked out once, since the program may change its environment between one pool and the next.

    @cached_property
    def _trust(self) -> ssl.SSLContext | None:
        return tls.client_context(self._url)

    @cached_property
    def _is_direct(self) -> bool:
        host = urlsplit(self._url).hostname or ""
        has_proxy = self._use_proxy and getproxies().keys() - {"no"}
        return not has_proxy or is_this_machine(host) or bool(proxy_bypass(host))
