"""`replace=True` puts a new tensor in the place of an old one, which stays whole if anything fails."""

import os
import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import gpumuster as gm
from gpumuster_core.coordination import names
from gpumuster_core.link.connection import PeerConnection
from support.peers import in_child
from support.values import bits, counting
from support.waiting import eventually

OLD = counting(9, 2)


def listed_by_each_node(place):
    return [place._link.ask(node, names.ListEntries()) for node in place._link.nodes]


def test_each_way_to_make_a_tensor_can_run_twice(place, tmp_path):
    np.save(tmp_path / "a.npy", OLD.numpy())
    earlier = place.zeros("table", 3, replace=True)
    for make, expected in (
        (lambda **options: place.put("table", -OLD, **options), -OLD),
        (lambda **options: place.put("table", place.tensor("table"), dtype="int8", **options), -OLD.char()),
        (lambda **options: place.put("table", iter(OLD.split(2)), **options), OLD),
        (lambda **options: place.zeros("table", (4, 1), **options), torch.zeros(4, 1)),
        (lambda **options: place.load("table", tmp_path / "a.npy", **options), OLD),
    ):
        with pytest.raises(gm.NameTakenError, match="replace=True"):
            make()
        table = make(replace=True)
        assert bits(table[:]) == bits(place.tensor("table")[:]) == bits(expected)
        with pytest.raises(gm.NotFoundError):
            earlier[0]
        assert place.segments() == [1, 1, 1]
        earlier = table


def test_the_old_tensor_can_be_read_while_the_new_one_is_made_and_outlives_a_failure(place):
    old = place.put("table", OLD)

    def batches():
        yield place.tensor("table")[:]
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        place.put("table", batches(), replace=True)
    with pytest.raises(gm.CapacityError):
        place.zeros("table", (1 << 45,), replace=True)
    assert bits(old[:]) == bits(OLD)


def test_the_old_tensor_stays_on_every_node_if_the_first_refuses_the_new_one(place, monkeypatch):
    old = place.put("table", OLD)
    publish = names.Publish
    monkeypatch.setattr(
        names, "Publish", lambda entry, n, decides, **rest: publish(entry, n + decides, decides, **rest)
    )
    with pytest.raises(gm.StateError, match="went to another process"):
        place.put("table", -OLD, replace=True)
    assert bits(old[:]) == bits(OLD)
    assert listed_by_each_node(place) == [[old._table.entry]] * 3
    eventually(lambda: place.segments() == [1, 1, 1])


@pytest.mark.parametrize(("last_words", "expected"), [("Publish", OLD), ("RemoveEntry", -OLD)])
def test_a_client_that_dies_half_way_through_leaves_one_of_the_two_whole(place, last_words, expected):
    place.put("table", OLD)

    def replace_and_die():
        request = getattr(names, last_words)
        setattr(names, last_words, lambda *a, **k: request(*a, **k) if k.get("decides") is False else os._exit(0))
        place.put("table", -OLD, replace=True)
        raise AssertionError

    with in_child(replace_and_die):
        pass
    assert bits(place.tensor("table")[:]) == bits(expected)
    again = place.zeros("table", 3, replace=True)  # This frees what the other has left.
    assert (listed_by_each_node(place), place.segments()) == ([[again._table.entry]] * 3, [1, 1, 1])


def test_many_replace_at_once_and_the_name_is_never_missing(place):
    place.zeros("table", 6)

    def replace(value):
        place.put("table", torch.full((6,), value), replace=True)
        place.tensor("table")

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(replace, range(40)))
    assert len(place.tensor("table")[:].unique()) == 1
    assert place.segments() == [1, 1, 1]


def test_a_failed_claim_leaves_open_the_socket_that_another_thread_is_about_to_read(place, monkeypatch):
    """If it were closed, a new socket could get its number, and that thread would take the new one's bytes."""
    receive, reading, may_read = PeerConnection.receive, queue.SimpleQueue(), threading.Event()
    is_held_up = threading.Event()

    def receive_late_from_the_first_node(connection):
        if threading.current_thread().name == "gpumuster-fanout":
            if connection.peer == place._link.nodes[0]:
                reading.put(connection)
                is_held_up.set()
                may_read.wait(30)
            is_held_up.wait(30)
        return receive(connection)

    with monkeypatch.context() as patch:
        patch.setattr(PeerConnection, "receive", receive_late_from_the_first_node)
        with pytest.raises(gm.CapacityError):
            place.zeros("huge", (1 << 30, 1 << 10))
    descriptor = reading.get(timeout=30).descriptor()
    may_read.set()
    assert descriptor >= 0
    assert place.zeros("huge", (4, 1))[3] == 0
