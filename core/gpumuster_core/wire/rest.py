"""Requests to the service, with its problem details raised as errors."""

import json
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar
from urllib.parse import quote, urlsplit

import httpx

from gpumuster_core import codec, limits
from gpumuster_core.config.settings import DEFAULT_PORT
from gpumuster_core.errors import AuthError, InvalidError, UnavailableError
from gpumuster_core.wire.frames import MEDIA_TYPE, Frame
from gpumuster_core.wire.http_pools import HttpPools
from gpumuster_core.wire.proxies import Refusal

T = TypeVar("T")

CLOCK_HEADER = "Gpumuster-Clock"
"""On some replies: the time on the service's clock."""
FIRST_SENT_HEADER = "Gpumuster-First-Sent"
"""On a request that may have arrived before: a time on the service's clock, before which it had not been sent."""

_PATIENCE_SECONDS = 20  # A service that has crashed is started again well within this time.
_CLOCK_DRIFT = 0.001  # The service's clock is taken to run no slower than ours by more than this share.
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


@dataclass(frozen=True)
class _Request:
    """`Client.request` explains the fields. `longest` is the wait for an answer if `seconds` gives none."""

    method: str
    path: str
    content: bytes | None = None
    query: Mapping[str, Any] | None = None
    headers: Mapping[str, str] | None = None
    patient: bool = True
    repeatable: bool = True
    harmless: bool = False
    seconds: float | None = None
    longest: float | None = None

    @property
    def doubt(self) -> str:
        if not (self.repeatable or self.harmless):
            return " The request may have been carried out, so it was not sent again."
        if self.method == "GET":
            return ""
        return f" The request may have been carried out, so look before you repeat it: {self.method} {self.path}."


class _Patience:
    """The time for trying again, which begins at the first failure."""

    def __init__(self) -> None:
        self._deadline: float | None = None

    def pause(self) -> bool:
        """Wait a moment before the next try. False if the time is up."""
        self._deadline = self._deadline or time.monotonic() + _PATIENCE_SECONDS
        if time.monotonic() >= self._deadline:
            return False
        time.sleep(0.2)
        return True


@dataclass(frozen=True)
class _ClockReading:
    theirs: float
    received: float

    def earliest_now(self) -> float:
        """The service's clock shows at least this, however long the reading took to arrive."""
        return self.theirs + (time.monotonic() - self.received) * (1 - _CLOCK_DRIFT)


class Client:
    """Safe across threads and forks. With `use_proxy`, requests to other machines follow the proxy variables."""

    def __init__(self, url: str, token: str, *, use_proxy: bool = True) -> None:
        self.url = normal_url(url)
        self.token = token.strip()
        if not (self.token.isascii() and self.token.isprintable() and self.token):
            raise AuthError("The token is empty or has characters that no token has. Copy it again.")
        self._pools = HttpPools(self.url, self.token, use_proxy=use_proxy)
        self._answered = False
        self._clock = _ClockReading(0, time.monotonic())

    @property
    def closed(self) -> bool:
        return self._pools.closed

    def get(self, kind: type[T], path: str, /, **query: Any) -> T:
        return codec.decode(kind, self.request("GET", path, query=query).json())

    def post(
        self,
        kind: type[T],
        path: str,
        body: object = None,
        headers: Mapping[str, str] | None = None,
        *,
        harmless: bool = False,
    ) -> T:
        return codec.decode(kind, self.request("POST", path, body, headers=headers, harmless=harmless).json())

    def exchange(
        self, method: str, path: str, frame: Frame | None = None, *, harmless: bool = False, **query: Any
    ) -> Frame:
        """Send and get frames, which carry tensors and pickles as they are."""
        response = self.request(method, path, frame, query=query, headers={"Accept": MEDIA_TYPE}, harmless=harmless)
        return Frame.from_bytes(response.content)

    def events(self) -> Iterator[tuple[str, Any]]:
        """The service's events, each as its name and its data. After a restart of the service they begin afresh."""
        timeout, patience = httpx.Timeout(None, connect=10, read=_EVENT_SECONDS), _Patience()
        while True:
            self.request("GET", "/v1/cluster")  # This waits for a service that is being started again, or raises.
            with (
                suppress(httpx.TransportError),
                self._pools.use() as pool,
                pool.stream("GET", f"{self.url}/v1/events", timeout=timeout) as stream,
            ):
                if not stream.is_success:
                    refusal = _refusal(stream)
                    if refusal.is_from_gateway and patience.pause():
                        continue
                    raise refusal.to_error(self.url)
                name, patience = "", _Patience()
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
        harmless: bool = False,
        seconds: float | None = None,
    ) -> httpx.Response:
        """A `patient` request outlasts a restart of the service, if it is safe to send again.

        A POST is safe if it has an idempotency key or is known not to have been sent. A proxy's 502 to 504 leaves that
        open, so it is then sent again only if a repeat is `harmless`. `seconds` limits the wait for an answer.
        """
        headers = {"Content-Type": MEDIA_TYPE if isinstance(body, Frame) else "application/json", **(headers or {})}
        headers["Prefer"] = ", ".join(filter(None, [headers.get("Prefer"), "respond-async"]))
        content = body.to_bytes() if isinstance(body, Frame) else None if body is None else codec.encode(body)
        repeatable = method != "POST" or "Idempotency-Key" in headers
        # Other methods wait for the user's work, which may take any time.
        longest = limits.SILENCE_SECONDS + limits.POLL_SECONDS * self._answered if method == "GET" else None
        request = _Request(method, path, content, query, headers, patient, repeatable, harmless, seconds, longest)
        while True:
            response = self._await_reply(request)
            if response.is_success:
                return response
            refusal = _refusal(response)
            is_forgotten = refusal.status == 410 and refusal.own_error is not None  # It has lost a deferred reply.
            if not (is_forgotten and patient and repeatable):
                raise refusal.to_error(self.url, request.doubt)

    def _await_reply(self, request: _Request) -> httpx.Response:
        """The service defers a reply that takes long, so that no proxy hangs up. This asks for it until it comes."""
        began, response = time.monotonic(), self._send(request)
        while response.status_code == 202 and response.headers.get("Preference-Applied") == "respond-async":
            if request.longest and time.monotonic() - began > request.longest:
                raise UnavailableError(
                    f"The gpumuster service at {self.url} has not answered {request.method} {request.path} "
                    f"within {request.longest:g} s. Its log may say why."
                )
            longest = limits.SILENCE_SECONDS + limits.POLL_SECONDS
            location = response.json()["location"]  # A proxy may have rewritten the header of that name.
            response = self._send(_Request("GET", location, patient=request.patient, longest=longest))
        return response

    def _send(self, request: _Request) -> httpx.Response:
        """The service's answer, or the proxy's last."""
        seconds, headers = request.seconds, dict(request.headers or {})
        timeout = httpx.Timeout(None, connect=min(10, seconds or 10), read=seconds or request.longest)
        first_sent, patience = self._clock.earliest_now(), _Patience()
        while True:
            may_wait = request.patient and self._answered
            try:
                with self._pools.use() as pool:
                    response = pool.request(
                        request.method,
                        self.url + request.path,
                        content=request.content,
                        params=request.query,
                        headers=headers,
                        timeout=timeout,
                    )
            except httpx.TransportError as error:
                if "CERTIFICATE_VERIFY_FAILED" in str(error):
                    raise AuthError(
                        f"The certificate of {self.url} is not trusted: {error}. Set GPUMUSTER_CA_FILE to a copy of "
                        "it or of its issuer's, and use a host name that it covers."
                    ) from None
                unsent = isinstance(error, httpx.ConnectError)
                if may_wait and (request.repeatable or unsent) and patience.pause():
                    continue
                self._answered &= not request.patient
                raise UnavailableError(
                    f"No answer from the gpumuster service at {self.url}: {error or type(error).__name__}. "
                    'Is "gpumuster serve" running there?'
                ) from None
            if response.is_success or not _refusal(response).is_from_gateway:
                self._answered = True
                if CLOCK_HEADER in response.headers:
                    self._clock = _ClockReading(float(response.headers[CLOCK_HEADER]), time.monotonic())
                return response
            headers[FIRST_SENT_HEADER] = str(first_sent)
            if not (request.repeatable or request.harmless):
                return response
            if not (may_wait and patience.pause()):
                self._answered &= not request.patient
                return response

    def close(self) -> None:
        self._pools.close()


def _refusal(response: httpx.Response) -> Refusal:
    return Refusal(response.status_code, response.headers.get, response.read())
