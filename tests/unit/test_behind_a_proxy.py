"""Deferred replies, the guard and the client's repeats, on a web server with made-up routes and no cluster."""

import asyncio
import socket
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import httpx
import pytest
import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from websockets.sync.server import serve

import gpumuster as gm
from gpumuster_core import limits
from gpumuster_core.link.membership import Access, NodeAccess
from gpumuster_core.link.pool import Link
from gpumuster_core.wire import rest
from gpumuster_core.wire.proxies import Refusal
from gpumuster_core.wire.relay import RelayStream
from gpumuster_core.wire.server import Endpoint
from gpumuster_service.api import problems
from gpumuster_service.api.callers import Callers
from gpumuster_service.api.deferring import Deferring
from gpumuster_service.api.guard import Guard
from gpumuster_service.tasks import Changes
from support.waiting import eventually

ASYNC = {"Prefer": "respond-async"}
ERRORS = {"refused": gm.NameTakenError("It is taken."), "crashed": ZeroDivisionError()}


def made_up_routes(seen):
    app = FastAPI()
    problems.install(app)
    app.add_middleware(Deferring)

    @app.api_route("/slow/{ending}", methods=["GET", "POST", "PUT"])
    async def slow(request: Request, ending: str):
        body = await request.body()
        seen.counts["slow"] += 1
        while not seen.gate.is_set():
            await asyncio.sleep(0.005)
        seen.counts["ready"] += 1
        if ending in ERRORS:
            raise ERRORS[ending]
        return StreamingResponse(iter([b"got ", body]), 201, {"Tensor-Dtype": "int8"})

    @app.api_route("/gateway/{status}/{times}", methods=["GET", "POST"])
    async def gateway(status: int, times: int):
        seen.counts["gateway"] += 1
        return Response("<html>", status if seen.counts["gateway"] <= times else 200)

    @app.get("/unavailable")
    async def unavailable():
        seen.counts["unavailable"] += 1
        raise gm.UnavailableError("Cannot reach node 1.")

    return app


@pytest.fixture(scope="module")
def running():
    seen = SimpleNamespace(counts=Counter(), gate=threading.Event())
    users = SimpleNamespace(name_for={b"adas": "ada"}.get)
    callers = Callers("token", SimpleNamespace(users=users, groups={}, revocations=Changes()))
    guard = Guard(made_up_routes(seen), callers, ["gpus.example"])
    server = uvicorn.Server(uvicorn.Config(guard, log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        seen.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        yield seen
        server.should_exit = server.force_exit = True
        thread.join(60)


@pytest.fixture
def service(running, monkeypatch):
    monkeypatch.setattr(limits, "QUIET_SECONDS", 0.05)
    running.counts.clear()
    running.gate.clear()
    yield running
    running.gate.set()
    eventually(lambda: running.counts["ready"] == running.counts["slow"])


@pytest.fixture
def http(service):
    headers = {"Authorization": "Bearer token"}
    with httpx.Client(base_url=service.url, headers=headers, timeout=60, verify=False, trust_env=False) as http:
        yield http


@pytest.fixture
def client(service):
    with closing(rest.Client(service.url, "token")) as client:
        client.request("GET", "/gateway/200/0")  # Nobody waits for a service that has never answered.
        service.counts.clear()
        yield client


def finish(service):
    service.gate.set()
    eventually(lambda: service.counts["ready"])


def test_a_deferred_reply_keeps_its_status_headers_and_body_needs_the_token_and_is_sent_once(service, http):
    first = http.post("/slow/well", content="[1]", headers=ASYNC)
    location = first.json()["location"]
    assert (first.status_code, first.headers["Location"]) == (202, location)
    assert http.get(location).headers["Preference-Applied"] == "respond-async"
    finish(service)
    assert http.get(location, headers={"Authorization": "Bearer wrong"}).status_code == 401
    assert http.get(location, headers={"Authorization": "Bearer adas"}).status_code == 403
    reply = http.get(location)
    assert (reply.status_code, reply.headers["Tensor-Dtype"], reply.text) == (201, "int8", "got [1]")
    assert (http.get(location).status_code, service.counts["slow"]) == (410, 1)


@pytest.mark.parametrize(("ending", "status"), [("refused", 409), ("crashed", 500)])
def test_a_deferred_error_is_the_routes_own(service, http, ending, status):
    location = http.post(f"/slow/{ending}", headers=ASYNC).json()["location"]
    finish(service)
    assert http.get(location).json()["status"] == status


def test_nothing_is_deferred_unasked(service, http):
    threading.Timer(0.2, service.gate.set).start()
    assert http.post("/slow/well").status_code == 201


def test_an_upload_is_not_answered_before_it_has_arrived(service, http):
    def slowly():
        yield b"first "
        time.sleep(0.2)
        yield b"second"

    location = http.put("/slow/well", content=slowly(), headers=ASYNC).json()["location"]
    finish(service)
    assert http.get(location).text == "got first second"


def test_a_fetch_that_has_hung_up_does_not_use_up_the_reply(service, http, monkeypatch):
    location = http.post("/slow/well", headers=ASYNC).json()["location"]
    monkeypatch.setattr(limits, "QUIET_SECONDS", 60)
    with pytest.raises(httpx.ReadTimeout):
        http.get(location, timeout=0.1)
    assert http.get("/gateway/200/0").is_success  # By now the server has seen the hang-up.
    finish(service)
    assert http.get(location).status_code == 201


def test_a_reply_that_nobody_fetches_is_dropped(service, http, monkeypatch):
    monkeypatch.setattr(limits, "REPLY_SECONDS", 0)
    location = http.post("/slow/well", headers=ASYNC).json()["location"]
    finish(service)
    time.sleep(0.1)  # Any look would fetch it.
    assert "may have been carried out" in http.get(location).json()["detail"]


def test_the_client_waits_for_a_deferred_reply_and_sends_its_request_once(service, client):
    threading.Timer(0.3, service.gate.set).start()
    assert (client.request("POST", "/slow/well", [1]).text, service.counts["slow"]) == ("got [1]", 1)


@pytest.mark.parametrize("method", ["GET", "POST"])
def test_a_request_whose_deferred_reply_is_lost_is_sent_again_only_if_it_reads(service, client, method):
    def forget_once(request):
        if "/replies/" in request.url.path and not service.gate.is_set():
            request.url = request.url.copy_with(path="/v1/replies/of-the-last-service")
            service.gate.set()

    def request():
        with client._pools.use() as pool:
            pool.event_hooks["request"].append(forget_once)
        client.request(method, "/slow/well")

    with ThreadPoolExecutor() as threads:
        error = threads.submit(request).exception(60)
    expected = (type(None), 2) if method == "GET" else (gm.UnavailableError, 1)
    assert (type(error), service.counts["slow"]) == expected


def test_a_read_that_is_deferred_for_ever_is_given_up(client, monkeypatch):
    monkeypatch.setattr(limits, "SILENCE_SECONDS", 0)
    monkeypatch.setattr(limits, "POLL_SECONDS", 0.5)
    with pytest.raises(gm.UnavailableError, match=r"has not answered GET /slow/well within 0\.5 s"):
        client.request("GET", "/slow/well")


@pytest.mark.parametrize("status", [502, 503, 504])
def test_after_a_gateways_error_only_what_is_harmless_is_sent_again(service, client, status):
    for method, terms in (("GET", {}), ("POST", {"harmless": True}), ("POST", {"headers": {"Idempotency-Key": "k"}})):
        service.counts.clear()
        assert (client.request(method, f"/gateway/{status}/1", **terms).is_success, service.counts["gateway"]) == (1, 2)
    service.counts.clear()
    with pytest.raises(gm.UnavailableError, match=f"The proxy at .* answered {status} .*may have been carried out"):
        client.request("POST", f"/gateway/{status}/1")
    assert service.counts["gateway"] == 1


def test_the_repeats_end_and_an_impatient_request_has_none(service, client, monkeypatch):
    monkeypatch.setattr(rest, "_PATIENCE_SECONDS", 0.3)
    with pytest.raises(gm.UnavailableError, match=r"The proxy at .* 502"):
        client.request("GET", "/gateway/502/1000", patient=False)
    assert service.counts["gateway"] == 1
    with pytest.raises(gm.UnavailableError, match=r"The proxy at .* 502"):
        client.request("GET", "/gateway/502/1000")
    assert service.counts["gateway"] > 2


def test_a_run_that_is_given_up_is_said_to_have_perhaps_started(client, monkeypatch):
    monkeypatch.setattr(rest, "_PATIENCE_SECONDS", 0)
    with pytest.raises(gm.UnavailableError, match="may have been carried out, so look before you repeat it: POST"):
        client.request("POST", "/gateway/502/1000", harmless=True)


def test_the_services_own_503_is_not_a_proxys(service, client):
    with pytest.raises(gm.UnavailableError, match=r"^Cannot reach node 1\.$"):
        client.request("GET", "/unavailable")
    assert service.counts["unavailable"] == 1


@pytest.mark.parametrize("body", [b'{"type": "about:blank", "detail": "No upstream."}', b"{}", b"[]", b"<html>"])
def test_problem_details_of_a_proxy_are_not_the_services(body):
    assert Refusal(503, {"Content-Type": "application/problem+json"}.get, body).is_from_gateway


def test_a_proxy_that_wants_a_password_is_not_taken_for_a_released_group():
    with serve(print, "127.0.0.1", 0, process_request=lambda connection, _: connection.respond(401, "Who?")) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        with pytest.raises(gm.UnavailableError, match=r"answered 401.*proxy"):
            RelayStream(f"http://127.0.0.1:{proxy.socket.getsockname()[1]}/v1/groups/g/relay/nodes/0", "pass")


def test_a_proxys_error_on_the_relay_does_not_hide_which_node_is_gone():
    with socket.create_server(("127.0.0.1", 0)) as closed:
        node = NodeAccess(3, "node-d", Endpoint("127.0.0.1", closed.getsockname()[1], "gone"))
    with serve(print, "127.0.0.1", 0, process_request=lambda connection, _: connection.respond(502, "")) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        relay = f"http://127.0.0.1:{proxy.socket.getsockname()[1]}/v1/groups/g/relay"
        link = Link.to(Access("behind-a-proxy", "g", "secret", (node,), (0,), relay=relay))
        with pytest.raises(gm.UnavailableError, match=r"Cannot reach node 3 \(node-d\).*The proxy at .* 502"):
            link.connect(link.nodes[0])


@pytest.mark.parametrize(
    ("host", "origin", "fetch_site", "status"),
    [
        ("gpus.example:8443", "https://gpus.example:8443", "", 200),
        ("gpus.example", "https://gpus.example", "", 200),
        ("gpus.example", "https://gpus.example:8443", "same-origin", 200),
        ("[::1]", "https://[::1]:8443", "same-origin", 200),
        ("gpus.example", "https://gpus.example:8443", "", 403),
        ("gpus.example", "https://gpus.example:8443", "same-site", 403),
        ("gpus.example:443", "https://gpus.example:8443", "same-origin", 403),
        ("gpus.example", "https://elsewhere.example:8443", "same-origin", 403),
        ("gpus.example", "null", "same-origin", 403),
        ("rebound.example", "https://rebound.example:8443", "same-origin", 403),
        ("127.0.0.1:7411", "https://rebound.example", "same-origin", 403),
    ],
)
def test_a_missing_port_is_forgiven_only_on_the_browsers_word(http, host, origin, fetch_site, status):
    headers = {"Host": host, "Origin": origin, "Sec-Fetch-Site": fetch_site, "X-Forwarded-Host": origin[8:]}
    assert http.post("/gateway/200/0", headers=headers).status_code == status
