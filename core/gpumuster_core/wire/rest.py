"""Requests to the service, with its problem details raised as errors."""

import json
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, TypeVar
from urllib.parse import quote, urlsplit
from urllib.request import getproxies, proxy_bypass

import httpx

from gpumuster_core import codec, limits
from gpumuster_core.config import tls
from gpumuster_core.config.settings import DEFAULT_PORT
from gpumuster_core.errors import AuthError, Error, InvalidError, UnavailableError
from gpumuster_core.system.network import is_this_machine
from gpumuster_core.wire.frames import MEDIA_TYPE, Frame, socket_options

T = TypeVar("T")

_PATIENCE_SECONDS = 20  # A service that has crashed is started again well within this time.
_EVENT_SECONDS = 15  # The service sends something every 5 s.


def normal_url(url: str) -> str:
    """`http://host:7411` from `host`, `host:7411` or a URL."""
    try:
        parts = urlsplit(url.strip() if "://" in url else f"http://{url.strip()}")
        port = "" if parts.port or "://" in url else f":{DEFAULT_PORT}"
    except ValueError as error:
        raise InvalidError(f"{url!r} is not the URL of a server: {error}.") from None
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise InvalidError(f"{url!r} is not the URL of a server. It should look like http://node-a:{DEFAULT_PORT}.")
    return f"{parts.scheme}://{parts.netloc}{port}{parts.path.rstrip('/')}"


def page_link(url: str, token: str) -> str:
    """Browsers send a fragment to no server."""
    return f"{url}/#token={quote(token, safe='')}"


class Client:
    """Safe across threads and forks. With `use_proxy`, requests to other machines follow the proxy variables."""

    def __init__(self, url: str, token: str, *, use_proxy: bool = True) -> None:
        self.url = normal_url(url)
        self.token = token.strip()
        if not (self.token.isascii() and self.token.isprintable() and self.token):
            raise AuthError("The token is empty or has characters that no token has. Copy it again.")
        self._use_proxy = use_proxy
        self._pools: dict[int, httpx.Client] = {}
        self._answered = False
        self.closed = False

    def get(self, kind: type[T], path: str, **query: Any) -> T:
        return codec.decode(kind, self.request("GET", path, query=query).json())

    def post(self, kind: type[T], path: str, body: object = None, headers: Mapping[str, str] | None = None) -> T:
        return codec.decode(kind, self.request("POST", path, body, headers=headers).json())

    def exchange(self, method: str, path: str, frame: Frame | None = None, **query: Any) -> Frame:
        """Send and get frames, which carry tensors and pickles as they are."""
        response = self.request(method, path, frame, query=query, headers={"Accept": MEDIA_TYPE})
        return Frame.from_bytes(response.content)

    def events(self) -> Iterator[tuple[str, Any]]:
        """The service's events, each as its name and its data. After a restart of the service they begin afresh."""
        timeout = httpx.Timeout(None, connect=10, read=_EVENT_SECONDS)
        while True:
            self.request("GET", "/v1/cluster")  # This waits for a service that is being started again, or raises.
            with (
                suppress(httpx.TransportError),
                self._pool().stream("GET", f"{self.url}/v1/events", timeout=timeout) as stream,
            ):
                if not stream.is_success:
                    stream.read()
                    raise self._error(stream)
                name = ""
                for line in stream.iter_lines():
                    field, _, value = line.partition(": ")
                    if field == "event":
                        name = value
                    elif field == "data":
                        yield name, json.loads(value)

    def request(
        self,
        method: str,
        path: str,
        body: object = None,
        *,
        query: Mapping[str, Any] | None = None,
        headers: Mapping[str, str] | None = None,
        patient: bool = True,
        seconds: float | None = None,
    ) -> httpx.Response:
        """A `patient` request outlasts a restart of the service, if it is safe to send again.

        `seconds` limits the wait for an answer.
        """
        headers = {"Content-Type": MEDIA_TYPE if isinstance(body, Frame) else "application/json", **(headers or {})}
        content = body.to_bytes() if isinstance(body, Frame) else None if body is None else codec.encode(body)
        repeatable = method != "POST" or "Idempotency-Key" in headers
        # Other methods wait for the user's work, which may take any time.
        longest = limits.SILENCE_SECONDS + limits.POLL_SECONDS * self._answered if method == "GET" else None
        deadline, timeout = None, httpx.Timeout(None, connect=min(10, seconds or 10), read=seconds or longest)
        while True:
            try:
                response = self._pool().request(
                    method, self.url + path, content=content, params=query, headers=headers, timeout=timeout
                )
                break
            except httpx.TransportError as error:
                if "CERTIFICATE_VERIFY_FAILED" in str(error):
                    raise AuthError(
                        f"The certificate of {self.url} is not trusted: {error}. Set GPUMUSTER_CA_FILE to a copy of "
                        "it or of its issuer's, and use a host name that it covers."
                    ) from None
                deadline = deadline or time.monotonic() + _PATIENCE_SECONDS
                unsent = isinstance(error, httpx.ConnectError)
                if not (patient and self._answered and (repeatable or unsent) and time.monotonic() < deadline):
                    self._answered &= not patient
                    raise UnavailableError(
                        f"No answer from the gpumuster service at {self.url}: {error or type(error).__name__}. "
                        'Is "gpumuster serve" running there?'
                    ) from None
                time.sleep(0.2)
        self._answered = True
        if not response.is_success:
            raise self._error(response)
        return response

    def close(self) -> None:
        self.closed = True
        if os.getpid() in self._pools:
            self._pools.pop(os.getpid()).close()

    def _pool(self) -> httpx.Client:
        if self.closed:
            raise UnavailableError(f"The connection to {self.url} has been closed.")
        if os.getpid() not in self._pools:
            terms: dict[str, Any] = {
                "limits": httpx.Limits(max_connections=None, keepalive_expiry=limits.KEEP_ALIVE_SECONDS / 2),
                "verify": tls.client_context(self.url) or False,  # For http, loading certificates would only take time.
            }
            host = urlsplit(self.url).hostname or ""
            has_proxy = self._use_proxy and getproxies().keys() - {"no"}
            if not has_proxy or is_this_machine(host) or proxy_bypass(host):
                terms["transport"] = httpx.HTTPTransport(socket_options=socket_options(limits.SILENCE_SECONDS), **terms)
            self._pools[os.getpid()] = httpx.Client(headers={"Authorization": f"Bearer {self.token}"}, **terms)
        return self._pools[os.getpid()]

    def _error(self, response: httpx.Response) -> Error:
        if response.headers.get("Content-Type") == "application/problem+json":
            with suppress(ValueError):
                return Error.from_problem(response.json())
        return UnavailableError(f"{self.url} answered {response.status_code}, and is not a gpumuster service.")
