"""Renewing leases, against a stand-in for the service."""

import json
import multiprocessing
import threading
from collections import Counter
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import gpumuster as gm
from gpumuster._lease import Leases
from gpumuster_core.wire.rest import Client
from support.waiting import eventually

REFUSALS = {"gone": gm.NotFoundError("It has gone."), "restarting": gm.UnavailableError("It is starting.")}


class Renewals(BaseHTTPRequestHandler):
    """Counts the renewals of each group. The group's name decides the answer."""

    def do_POST(self):
        group = self.path.split("/")[3]
        self.server.renewals[group] += 1
        if group == "unanswered":
            self.server.ending.wait()
            return
        error = REFUSALS.get(group)
        with suppress(ConnectionError):
            self.send_response(error.status if error else 204)
            self.send_header("Content-Type", "application/problem+json")
            self.end_headers()
            self.wfile.write(json.dumps(error.to_problem()).encode() if error else b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def service():
    with ThreadingHTTPServer(("127.0.0.1", 0), Renewals) as server:
        server.renewals, server.ending = Counter(), threading.Event()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.ending.set()
        server.shutdown()


@pytest.fixture
def leases(service):
    client = Client(f"127.0.0.1:{service.server_port}", "token")
    leases = Leases(client)
    yield leases
    leases.drop_all()
    client.close()


def renewing_threads():
    return {thread for thread in threading.enumerate() if thread.name == "gpumuster-lease"}


def test_1000_leases_share_one_thread_which_ends_with_the_last_and_comes_back(service, leases):
    before = renewing_threads()
    for number in range(1000):
        leases.keep(f"long-{number}", 3600)
    leases.keep("short", 0.2)
    eventually(lambda: service.renewals["short"] >= 2)
    (thread,) = renewing_threads() - before
    assert set(service.renewals) == {"short"}
    assert len(leases.drop_all()) == 1001
    eventually(lambda: not thread.is_alive())
    leases.keep("later", 0.2)
    eventually(lambda: service.renewals["later"])


def test_a_renewal_that_gets_no_answer_is_tried_again_and_does_not_stop_the_others(service, leases):
    leases.keep("unanswered", 0.2)
    leases.keep("other", 0.2)
    eventually(lambda: service.renewals["unanswered"] >= 3 and service.renewals["other"] >= 3)


def test_a_group_that_has_gone_is_dropped_but_not_one_whose_service_is_away(service, leases):
    leases.keep("gone", 1)
    leases.keep("restarting", 1)
    eventually(lambda: service.renewals["restarting"] >= 3)
    assert leases.drop_all() == ["restarting"]


def test_a_forked_child_renews_only_its_own_groups_even_if_the_lock_was_held(service, leases):
    def in_child():
        leases.drop("parents")
        leases.keep("childs", 0.2)
        assert renewed.wait(60)
        assert leases.drop_all() == ["childs"]

    def hold_the_lock():
        with leases._renewer()._changed:
            held.set()
            forked.wait()

    forking = multiprocessing.get_context("fork")
    held, forked, renewed = threading.Event(), threading.Event(), forking.Event()
    leases.keep("parents", 3600)
    threading.Thread(target=hold_the_lock, daemon=True).start()
    held.wait()
    child = forking.Process(target=in_child, daemon=True)
    child.start()
    forked.set()
    eventually(lambda: service.renewals["childs"])
    renewed.set()
    child.join(60)
    assert (child.exitcode, leases.drop_all()) == (0, ["parents"])
