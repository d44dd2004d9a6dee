"""A replay buffer while writers and samplers race, are stopped and are killed, and while a node is stopped."""

import itertools
import os
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from unittest import mock

import pytest
import torch

import gpumuster as gm
from gpumuster.torchrl import replay_buffer
from gpumuster_core.link.connection import PeerConnection
from gpumuster_core.replay import client, protocol
from gpumuster_core.replay.layout import Description
from gpumuster_core.replay.ring import Counts, Ring
from support.peers import await_stop, doomed_child, fails_in_time, in_child, stop_myself, stopped
from support.replay import items, numbers_of, priorities_of, with_priorities
from support.tables import place_on_nodes
from support.waiting import eventually

pytestmark = [pytest.mark.timeout(120), pytest.mark.usefixtures("one_thread")]

WIDTH, BATCH, LIFE = 1000, 4, 100_000  # A writer's items have numbers from its life times `LIFE` on.


def priority_of(numbers):
    return 1 + torch.as_tensor(numbers) % 5


@pytest.mark.parametrize("prioritized", [False, True], ids=["uniform", "prioritized"])
@pytest.mark.parametrize("capacity", [9, 30_000], ids=["overwriting", "growing"])
def test_4_writers_and_2_samplers_with_kills_see_whole_items_and_lose_none(place, capacity, prioritized):
    def get(node):
        return replay_buffer(place.seen_from(node), "replay", capacity, items(0, WIDTH), prioritized=prioritized)

    buffer, kills, dice = get(0), 24, random.Random(0)
    acknowledged, samples = torch.zeros(6 + kills, dtype=torch.int64).share_memory_(), torch.zeros(2).share_memory_()

    def append(mine, numbers):
        batch = items(numbers, WIDTH)
        mine.extend(with_priorities(batch, priority_of(batch["number"])) if prioritized else batch)

    def write(life):
        mine = get((0, 1, 2, None)[life % 4])
        for start in range(life * LIFE, life * LIFE + 800, BATCH):
            append(mine, range(start, start + BATCH))
            acknowledged[life] += BATCH

    def sample(number):
        mine = get(1 + number)
        while True:
            batch = mine.sample(32, wait=True)
            mine.update_tensordict_priority(with_priorities(batch, priority_of(numbers_of(batch))))
            samples[number] += 1

    def start(role, life):
        stack = ExitStack()
        stack.enter_context(doomed_child(lambda: write(life) if role < 4 else sample(role - 4)))
        return stack

    with ExitStack() as everyone:
        running = [everyone.enter_context(start(role, role)) for role in range(6)]
        for life in range(6, 6 + kills):
            before, role = samples.clone(), dice.randrange(6)
            eventually(lambda: (samples > before).all())  # noqa: B023 - it runs at once
            time.sleep(dice.random() / 50)
            running[role].close()
            running[role] = everyone.enter_context(start(role, life))
    append(buffer, range(LIFE - 1, LIFE))  # The kills have left nothing in its way.
    stored, total = numbers_of(buffer[:]), int(acknowledged.sum()) + 1
    assert total > 200
    assert total <= buffer.write_count <= total + (kills + 4) * BATCH
    assert len(set(stored)) == len(stored)
    # A node may yet add a batch that it has received whole from a writer that was then killed.
    eventually(lambda: len(numbers_of(buffer[:])) == min(capacity, buffer.write_count), 5)
    if capacity > 9:
        assert {life * LIFE + n for life, count in enumerate(acknowledged.tolist()) for n in range(count)} < set(stored)
    if prioritized:
        eventually(lambda: priorities_of(buffer) == priority_of(numbers_of(buffer[:])).tolist(), 5)


def test_a_writer_that_stops_halfway_through_its_items_blocks_nobody_and_adds_none(place):
    buffer = replay_buffer(place, "replay", 100, items(0, WIDTH))

    def write_half():
        def write(connection, data):
            if len(data) > WIDTH:
                connection.socket.sendall(data[: len(data) // 2])
                stop_myself()
            connection.socket.sendall(data)

        PeerConnection.write = write
        buffer.extend(items(range(50, 70), WIDTH))

    with doomed_child(write_half) as writer:
        await_stop(writer)
        assert buffer.extend(items([0, 1], WIDTH)).tolist() == [0, 1]
    assert buffer.add(items(2, WIDTH)) == 2
    assert numbers_of(buffer[:]) == [0, 1, 2]


@pytest.mark.parametrize("node", [0, 2])
def test_an_add_that_a_stopped_node_fails_is_finished_later_and_leaves_no_gap(node):
    with place_on_nodes(3, silence=1) as place:
        buffer = replay_buffer(place.seen_from(1), "replay", 100, items(0), prioritized=True)
        buffer.extend(items(range(3)))
        with stopped(place.pids[node]):
            with fails_in_time(gm.UnavailableError, f"node {node}") as caught:
                buffer.extend(items(range(3, 6)))
            assert "will still be written" in str(caught.value)
            with fails_in_time(gm.UnavailableError, f"node {node}") as caught:
                buffer.extend(items(range(50, 53)))
            assert "have not been written" in str(caught.value)
            assert node == 0 or len(buffer) == 3
        eventually(lambda: len(buffer) == 6)
        assert buffer.add(items(6)) == 6
        assert numbers_of(buffer[:]) == sorted(set(numbers_of(buffer.sample(500)))) == list(range(7))


def test_an_add_that_its_own_node_does_not_answer_says_that_it_may_count():
    with place_on_nodes(2, silence=1) as place:
        buffer = replay_buffer(place.seen_from(1), "replay", 100, items(0))
        buffer.add(items(0))
        with stopped(place.pids[1]), fails_in_time(gm.UnavailableError, "node 1") as caught:
            buffer.extend(items([1, 2]))
        assert "may have reached that node" in str(caught.value)
        eventually(lambda: len(buffer) == 3)


@pytest.mark.parametrize("write", ["extend", "assign", "load"])
def test_a_write_in_pieces_that_a_stopped_node_fails_says_which_items_count(write, monkeypatch):
    with place_on_nodes(2, silence=1) as place, ExitStack() as stopping:
        buffer, saved = (replay_buffer(place, name, 6, items(0)) for name in ("replay", "saved"))
        buffer.extend(items(range(6)))
        saved.extend(items(range(10, 16)))
        state, ask, pieces = saved.state_dict(), protocol.ask, itertools.count(1)

        def stop_a_node_at_the_second_piece(exchange, node, request):
            if isinstance(request, protocol.Append | protocol.Assign) and next(pieces) == 2:
                stopping.enter_context(stopped(place.pids[1]))
            return ask(exchange, node, request)

        monkeypatch.setattr(protocol, "ask", stop_a_node_at_the_second_piece)
        monkeypatch.setattr(client, "_PIECE_BYTES", 2 * buffer.storage.replay.slots.row_bytes)
        which = r"will still be written .* They are items\[2:4\] of the 6 .* none after them"
        call, said = {
            "extend": (lambda: buffer.extend(items(range(10, 16))), which),
            "assign": (lambda: buffer.__setitem__(slice(None), items(range(10, 16))), which),
            "load": (lambda: buffer.load_state_dict(state), "Load it again"),
        }[write]
        with pytest.raises(gm.UnavailableError, match=said):
            call()
        stopping.close()
        eventually(lambda: numbers_of(buffer[:]) == [10, 11, 12, 13, 4, 5])


def test_an_assignment_to_one_key_that_cannot_read_the_others_says_that_it_changes_nothing():
    with place_on_nodes(2, silence=1) as place:
        buffer = replay_buffer(place, "replay", 2, items(0))
        buffer.extend(items([0, 1]))
        with stopped(place.pids[1]), pytest.raises(gm.UnavailableError, match=r"node 1.*have not been written"):
            buffer.set_("number", torch.tensor([7, 8]))
        buffer.add(items(2))
        assert numbers_of(buffer[:]) == [2, 1]


def test_an_assignment_that_a_stopped_node_fails_holds_up_later_items_and_so_never_lands_on_them():
    with place_on_nodes(3, silence=1) as place:
        buffer = replay_buffer(place.seen_from(1), "replay", 3, items(0))
        buffer.extend(items(range(3)))
        buffer[:] = items([3, 4, 5])  # Now the first node has a connection to each.
        with stopped(place.pids[2]):
            with fails_in_time(gm.UnavailableError, "node 2"):
                buffer[:] = items([10, 11, 12])
            with fails_in_time(gm.UnavailableError, "An earlier write"):  # Its slot is not on the stopped node.
                buffer.add(items(20))
        eventually(lambda: buffer.write_count == 4)
        buffer.extend(items([21, 22]))
        assert numbers_of(buffer[:]) == [20, 21, 22]


def test_a_child_can_use_a_buffer_that_another_thread_was_using_at_the_fork(place):
    buffer = replay_buffer(place, "replay", 3, items(0), batch_size=2, prefetch=2)
    buffer.add(items(7))
    buffer.sample()

    def use():
        signal.alarm(20)
        assert (len(buffer), numbers_of(buffer[:]), [len(buffer.sample()) for _ in range(5)]) == (1, [7], [2] * 5)

    with ThreadPoolExecutor(1) as pool:
        buffer.synchronize()
        pool.submit(buffer._replay_lock.acquire).result()
        with in_child(use):
            pass


def test_a_node_that_is_gone_fails_adds_at_once_and_a_drop_ends_the_tries():
    with place_on_nodes(2, silence=1) as place:
        buffer = replay_buffer(place, "replay", 100, items(0))
        os.kill(place.pids[1], signal.SIGKILL)
        os.waitid(os.P_PID, place.pids[1], os.WEXITED | os.WNOWAIT)
        with pytest.raises(gm.UnavailableError, match="node 1"):
            buffer.extend(items(range(4)))
        assert len(buffer) == 0
        gm.drop(buffer)
        with pytest.raises(gm.NotFoundError):
            buffer.add(items(0))


def ring_of(capacity, patience=30):
    shown = []
    with mock.patch("gpumuster_core.replay.ring.new_generation", int):  # Its generations begin at 0.
        return Ring(Description(capacity, (), (), None), shown.append, patience), shown


def test_a_commit_waits_for_earlier_reservations_and_both_may_be_repeated():
    ring, shown = ring_of(10, patience=0.05)
    assert [ring.reserve(id, count, "a") for id, count in [(1, 3), (2, 4), (1, 3)]] == [(0, 0), (3, 3), (0, 0)]
    with pytest.raises(gm.UnavailableError, match="An earlier write to the replay buffer, by a"):
        ring.commit(2, None)
    assert shown == []
    for id in (1, 2, 1):
        ring.commit(id, None)
    assert shown == [Counts(3, 3, 3), Counts(7, 7, 7)]


def test_no_slot_is_reserved_twice_at_once_and_a_large_write_is_not_overtaken():
    ring, _ = ring_of(4)
    ring.reserve(1, 2, "a")
    with ThreadPoolExecutor(2) as pool:
        large = pool.submit(ring.reserve, 2, 4, "b")
        eventually(ring._turn.locked)
        small = pool.submit(ring.reserve, 3, 1, "c")
        for id, waiting, first in zip(itertools.count(1), (large, small), [(2, 2), (2, 6)]):
            with pytest.raises(TimeoutError):
                waiting.result(0.1)
            ring.commit(id, None)
            assert waiting.result() == first
