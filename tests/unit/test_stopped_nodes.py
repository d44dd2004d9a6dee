"""A node server or a client that is stopped fails its own callers in time, and stalls nobody else."""

import os
import secrets
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from gpumuster_core.coordination import names
from gpumuster_core.coordination.rendezvous import Participant
from gpumuster_core.errors import FileError, StateError, UnavailableError
from gpumuster_core.link import fanout
from gpumuster_core.link.membership import ListStoppedRanks
from gpumuster_core.link.pool import Link
from gpumuster_core.rows import create
from gpumuster_core.rows.client.table import Table
from gpumuster_core.rows.io import loading, saving
from gpumuster_core.serialization.arrays import Spec
from support.peers import PROMISED, SILENCE, await_stop, fails_in_time, in_child, node_servers, stop_myself, stopped

pytestmark = pytest.mark.timeout(60)

VALUES = np.arange(16, dtype=np.int64).reshape(8, 2)


@pytest.fixture(scope="module")
def nodes():
    with node_servers(2) as started:
        yield started


def put(link, values=VALUES, name=None):
    return create.put(link, name or secrets.token_hex(4), Spec.of(values), "cpu", lambda a, b: values[a:b])


@pytest.mark.parametrize("node", [0, 1])
def test_whatever_needs_a_stopped_node_fails_and_names_it(nodes, node, tmp_path):
    link, pids = nodes
    table, doomed = put(link), put(link)
    wide = create.zeros(link, f"wide-{node}", Spec((2, 32 << 20), "uint8"), "cpu")
    np.save(tmp_path / "rows.npy", VALUES)
    uses = {
        "gather": lambda: table.gather(np.arange(8)),
        "write": lambda: table.write(np.arange(8), VALUES),
        "large write": lambda: wide.write(np.array([node]), np.ones((1, 32 << 20), np.uint8)),
        "zeros": lambda: create.zeros(link, f"zeros-{node}", Spec((8,), "int8"), "cpu"),
        "put": lambda: put(link),
        "load": lambda: loading.load(link, loading.LoadSpec(f"loaded-{node}", (str(tmp_path / "rows.npy"),))),
        "save": lambda: saving.save(table, tmp_path / "saved"),
        "drop": lambda: names.remove(link, doomed.entry),
        "stitch": lambda: Participant(link, 0, f"series-{node}").swap(None),
    }

    def attempt(use):
        with fails_in_time(UnavailableError, rf"node {node} \(host-{node}\)"):
            use()

    with ThreadPoolExecutor(len(uses)) as pool, stopped(pids[node]):
        attempts = {name: pool.submit(attempt, use) for name, use in uses.items()}
        assert {name: done.exception(20) for name, done in attempts.items()} == dict.fromkeys(uses)
    assert np.array_equal(table.gather(np.arange(8)), VALUES)


@pytest.mark.parametrize("connected", [False, True])
def test_a_fan_out_has_one_deadline_and_a_stopped_peer_delays_no_other(nodes, connected):
    link, pids = nodes[0] if connected else Link(nodes[0].access), nodes[1]
    requests = dict.fromkeys(link.nodes, ListStoppedRanks())
    if connected:
        fanout.ask_all(link, requests)
    with stopped(pids[0]):
        began = time.monotonic()
        answered, late = fanout.outcomes(link, requests, 0.5)
        assert time.monotonic() - began < 0.5 + 2
    assert answered == (link.nodes[1], [])
    assert isinstance(late[1], UnavailableError)
    assert fanout.ask_each(link, requests) == {node: [] for node in link.nodes}


def test_names_are_found_on_another_node_while_the_first_is_stopped(nodes):
    link, pids = nodes
    entry = put(link).entry
    with stopped(pids[0]):
        assert names.look_up(link, names.TensorEntry, entry.name) == entry


def test_a_long_request_and_a_long_claim_are_not_cut_off(nodes):
    link, _ = nodes

    def come_late():
        with names.claiming(link, "slow") as claim:
            claimed.set()
            time.sleep(2 * SILENCE)
            claim.publish(entry)
        return Participant(link, 1, "long").swap("late")

    claimed, entry = threading.Event(), names.ObjectEntry("slow", 1, "Slow", 0)
    with ThreadPoolExecutor(2) as pool:
        swaps = [pool.submit(come_late), pool.submit(Participant(link, 0, "long").swap, "early")]
        claimed.wait()
        with names.claiming(link, "slow") as second:
            assert second.holder == entry
        assert [swap.result() for swap in swaps] == [["early", "late"]] * 2


def test_the_claim_of_a_stopped_client_passes_on_and_the_client_is_told(nodes):
    link, _ = nodes

    def stop_half_way():
        with pytest.raises(StateError, match="went to another process"), create.creating(link, "t", Spec.of(VALUES)):
            stop_myself()

    with in_child(stop_half_way) as pid:
        await_stop(pid)
        began = time.monotonic()
        table = put(link, name="t")
        assert time.monotonic() - began < PROMISED
        os.kill(pid, signal.SIGCONT)
    assert np.array_equal(Table(link, table.entry).gather(np.arange(8)), VALUES)


def test_a_save_does_not_wait_for_ever_behind_a_stopped_one(nodes, tmp_path):
    table = put(nodes[0])
    stops = iter([stop_myself])

    with in_child(
        lambda: saving._save(table.link, saving.Contents({"": table.entry}), tmp_path, lambda _: next(stops, bool)())
    ) as pid:
        await_stop(pid)
        with fails_in_time(FileError, "Another process is saving"):
            saving.save(table, tmp_path)
        os.kill(pid, signal.SIGCONT)
    saving.save(table, tmp_path)
