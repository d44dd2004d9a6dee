"""Shared objects: making them, and what their proxies can do."""

import itertools
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.distributed as dist

import gpumuster as gm
from support.programs import output_of, pointing_at, script, start_python
from support.values import DTYPES, bits, counting, random_bits
from support.waiting import eventually


class Picky(Exception):
    def __init__(self, code, *, reason):
        super().__init__(f"code {code}: {reason}")
        self.code = code


class Shelf:
    def __init__(self):
        self.label = "shelf"

    def relabel(self, label):
        self.label = label
        return self


class Box:
    made = 0

    def __init__(self, *items):
        Box.made += 1
        self.items = list(items)
        self._secret = 7
        self._shelf = Shelf()
        self.open_cursors = 0
        self.arrived = threading.Event()

    shelf = property(lambda self: self._shelf)
    first = property(lambda self: self.items[0])

    def add(self, item):
        items = self.items
        time.sleep(0)  # Another call that got in now would lose an item.
        self.items = [*items, item]
        return self

    def echo(self, *args, **kwargs):
        return args, kwargs

    def do(self, function, *args):
        return function(self, *args)

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.items[index]

    def __setitem__(self, index, item):
        self.items[index] = item

    def __iter__(self):
        self.open_cursors += 1
        try:
            yield from itertools.cycle(self.items)
        finally:
            self.open_cursors -= 1


def test_ranks_that_ask_at_once_get_one_instance(group):
    before = sum(group.run(lambda: Box.made))

    def fill():
        me = gm.here()
        dist.barrier()
        box = me.options(rank=me.rank).share("box", Box)
        for step in range(50):
            box.add((me.rank, step))
        return gm.owner(box)

    assert len(set(group.run(fill))) == 1
    assert sorted(group.share("box", Box).items) == list(itertools.product(range(4), range(50)))
    assert sum(group.run(lambda: Box.made)) == before + 1


def test_an_object_is_on_rank_0_or_the_chosen_one_and_can_be_listed_and_dropped(group):
    first, far = group.share("first", Box, 1), group.options(rank=3).share("far", Box)
    assert [(gm.owner(box), box.do(lambda _: gm.here().rank)) for box in (first, far)] == [(0, 0), (3, 3)]
    assert group.objects() == {"first": first, "far": far}
    gm.drop(first)
    assert group.share("first", Box, 2).first == 2
    with pytest.raises(gm.NotFoundError, match="dropped"):
        first.add(1)
    with pytest.raises(gm.NameTakenError, match="an object named 'far'"):
        group.zeros("far", 4)
    with pytest.raises(gm.InvalidError, match="ranks 0 to 3"):
        group.options(rank=4).share("beyond", Box)


def test_a_proxy_feels_like_the_object(group):
    box = group.share("box", Box)
    assert (bool(box), len(box)) == (False, 0)
    assert box.add("a").add("b") == box
    box[1] = "c"
    assert (bool(box), len(box), box[-1], box[:], box.first, "c" in box) == (True, 2, "c", ["a", "c"], "a", True)
    box._secret += 1
    assert box.do(lambda self: self._secret) == 8
    del box._secret
    assert not hasattr(box, "_secret")
    assert box.echo(1, timeout=2) == ((1,), {"timeout": 2})


def test_attributes_that_are_not_data_stay_on_the_rank(group):
    box = group.share("box", Box)
    box.shelf.label = "set"
    assert box.do(lambda self: self.shelf.label) == "set"
    assert box.shelf.relabel("called").label == "called"
    assert type(copy := gm.fetch(box.shelf)) is Shelf
    assert copy.label == "called"


def test_an_endless_iteration_is_a_cursor_that_goes_with_its_caller(group):
    box = group.share("box", Box, 1, 2)
    one, two = iter(box), iter(box)
    assert [next(one), next(two), *itertools.islice(one, 4)] == [1, 1, 2, 1, 2, 1]
    assert box.open_cursors == 2
    del one, two
    eventually(lambda: box.open_cursors == 0)
    assert list(box.do(lambda self: (item * 10 for item in self.items))) == [10, 20]


def test_built_in_containers_can_be_shared(group):
    table = group.share("table", dict, a=1)
    table["b"] = 2
    assert (dict(table), list(table), table.pop("a"), str(table)) == ({"a": 1, "b": 2}, ["a", "b"], 1, "{'b': 2}")
    with pytest.raises(KeyError):
        table["a"]


def test_exceptions_keep_their_type_and_carry_the_remote_traceback(group):
    box = group.options(rank=2).share("box", Box)

    def fail(_, kind, *args, **kwargs):
        raise kind(*args, **kwargs)

    with pytest.raises(Picky, match=r"^code 3: too big$") as caught:
        box.do(lambda self: fail(self, Picky, 3, reason="too big"))
    assert caught.value.code == 3
    assert "Rank 2 on" in str(caught.value.__cause__)
    assert "raise kind(*args, **kwargs)" in str(caught.value.__cause__)
    for kind in (TimeoutError, ConnectionResetError, StopIteration):
        with pytest.raises(kind, match="the user's own") as caught:
            box.do(fail, kind, "the user's own")
        assert type(caught.value) is kind
    with pytest.raises(gm.RankError, match="SystemExit"):
        box.do(lambda _: sys.exit(1))
    assert len(box) == 0


def test_bad_calls_are_named_and_the_next_call_gets_its_own_answer(group):
    with pytest.raises(ZeroDivisionError):
        group.share("box", lambda: 1 / 0)
    box = group.share("box", Box)
    with pytest.raises(AttributeError, match="'Box' object has no attribute 'sampel'"):
        box.sampel(4)
    with pytest.raises(gm.InvalidError, match=r"argument of box\.add cannot be pickled"):
        box.add(threading.Lock())
    with pytest.raises(gm.InvalidError, match="result of do cannot be pickled"):
        box.do(lambda _: threading.Lock())
    with pytest.raises(gm.DeadlineError, match=r"box\.do on rank 0 did not answer within 0\.2 s"):
        box.do.options(timeout=0.2)(lambda self: self.arrived.wait(1) or "late")
    assert box.echo("mine") == (("mine",), {})


def test_an_object_answers_while_its_rank_computes_or_waits_in_a_collective(group):
    boxes = [group.options(rank=rank).share(f"box{rank}", Box) for rank in (0, 1)]

    def work():
        rank = gm.here().rank
        if rank < 2:
            boxes[rank].add("begun")
        while rank == 0 and not os.environ.pop("GO", None):
            pass
        dist.barrier()

    run = group.submit(work)
    eventually(lambda: [box.items for box in boxes] == [["begun"]] * 2)
    assert run.status == "running"
    boxes[0].do(lambda _: os.environ.update(GO="1"))
    run.result()


def test_a_concurrent_object_may_block_until_another_call_arrives(group):
    box = group.options(concurrent=True).share("box", Box)
    waiting = box.do.future(lambda self: self.add("waiting").arrived.wait(60))
    eventually(lambda: len(box))
    box.arrived.set()
    assert waiting.result() is True


def test_futures_keep_their_order_and_the_arguments_that_they_were_given(group):
    box, value = group.share("box", Box), torch.zeros(())
    futures = [box.add.future(value.add_(1)) for _ in range(30)]
    assert [int(item) for item in box.items] == list(range(1, 31))
    assert all(future.done() for future in futures)
    assert isinstance(box.do.future(lambda _: 1 / 0).exception(), ZeroDivisionError)


def test_tensors_and_arrays_travel_bit_for_bit_and_are_the_callers_own(group, tmp_path):
    box = group.options(rank=2).share("box", Box)
    sent = {str(dtype): random_bits((3, 5), dtype).t() for dtype in DTYPES} | {"large": counting(3 << 20)}
    mapped = np.memmap(tmp_path / "mapped", np.int32, "w+", shape=(4,))
    mapped[:] = [1, 2, 3, 4]
    (got, array), _ = box.echo(sent, mapped[1:])
    assert {key: bits(value) for key, value in got.items()} == {key: bits(value) for key, value in sent.items()}
    assert (type(array), array.tolist()) == (np.ndarray, [2, 3, 4])
    box.add(counting(1000, 1000)[7])
    assert box.do(lambda self: self.first.untyped_storage().nbytes()) == 8000
    box.first.zero_()
    assert box.first[1] == 7001


def test_a_caller_that_does_not_read_its_reply_holds_nobody_up(cluster, group, tmp_path):
    box = group.share("box", Box)
    source = """
        import os, signal, torch, gpumuster as gm
        pid = os.getpid()
        def large(self):
            os.kill(pid, signal.SIGSTOP)
            return self.add(torch.ones(1 << 24)).first
        print(int(gm.connect().find("shared").object("box").do(large).sum()))
        """
    client = start_python(script(tmp_path, source), env=pointing_at(cluster))
    eventually(lambda: len(box))
    box.do(lambda self: self.first.zero_()[0])
    client.send_signal(signal.SIGCONT)
    assert client.communicate()[0] == f"{1 << 24}\n"


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL], ids=str)
def test_a_caller_that_is_interrupted_or_dies_mid_call_spoils_no_later_call(cluster, group, tmp_path, how):
    box = group.share("box", Box)
    source = f"""
        import os, time, gpumuster as gm
        box, pid = gm.connect().find("shared").object("box"), os.getpid()
        try:
            box.do(lambda self: (os.kill(pid, {int(how)}), time.sleep(0.3), self.add("finished"), "stale")[-1])
        except KeyboardInterrupt:
            print(box.echo("fresh")[0][0])
        """
    client = start_python(script(tmp_path, source), env=pointing_at(cluster), stderr=subprocess.DEVNULL)
    assert (client.communicate()[0], client.returncode) == (("fresh\n", 0) if how == signal.SIGINT else ("", -9))
    assert box.items == ["finished"]


class Echoes(torch.utils.data.Dataset):
    def __init__(self, box):
        self.box = box

    def __len__(self):
        return 200

    def __getitem__(self, index):
        return self.box.echo(index)[0][0]


def test_one_handle_serves_threads_and_forked_data_loader_workers(cluster, group):
    box = group.share("box", Box)
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(Echoes(box).__getitem__, range(400))) == list(range(400))
    loader = torch.utils.data.DataLoader(Echoes(box), 10, num_workers=2, multiprocessing_context="fork")
    assert [(batch.tolist(), len(box)) for batch in loader] == [(list(range(n, n + 10)), 0) for n in range(0, 200, 10)]
    assert cluster.token.encode() not in pickle.dumps(box)


def test_a_call_to_a_dead_rank_fails_and_after_a_restart_the_name_is_free(group):
    kept, doomed = group.share("kept", Box, 1), group.options(rank=3).share("doomed", Box, 1)
    for _ in range(2):
        with pytest.raises(gm.RankError, match="Rank 3, which holds doomed, has died") as caught:
            doomed.do(lambda _: os._exit(1))
        assert caught.value.rank == 3
    eventually(lambda: group.info().state == "failed")
    group.restart()
    with pytest.raises(gm.NotFoundError, match="lost when that rank was replaced"):
        len(doomed)
    assert (kept.first, group.options(rank=3).share("doomed", Box, 2).first) == (1, 2)


def test_calls_work_through_the_relay_with_the_clients_own_modules(cluster, group, tmp_path):
    script(tmp_path, "class Point:\n    def __init__(self, x): self.x = x", "shapes.py")
    source = """
        import psutil, torch, gpumuster as gm
        from shapes import Point
        group = gm.connect().find("shared")
        points = group.options(rank=3).share("points", list)
        points.append(Point(torch.arange(500_000)))
        assert [int(point.x[-1]) for point in points] == [499_999]
        assert group.spawn(Point, 4).x == [4] * 4
        print(*{c.raddr.port for c in psutil.Process().net_connections() if c.raddr})
        """
    ports = output_of(sys.executable, script(tmp_path, source), env=pointing_at(cluster, GPUMUSTER_RELAY="1"))
    assert ports.split() == [cluster.url.rpartition(":")[2]]


def test_objects_are_listed_called_and_dropped_over_rest(group, http):
    objects = "/v1/groups/shared/objects"
    box = group.share("box", Box)
    group.options(name="all").spawn(lambda: Box(gm.here().rank))
    assert [(o["name"], o["type"], o["rank"]) for o in http.get(objects).json()] == [
        ("box", "Box", 0),
        ("all", "Box", None),
    ]
    tensor = {"shape": [2], "dtype": "float32", "data": [1.5, "NaN"]}
    assert http.post(f"{objects}/box/calls/add", json={"kwargs": {"item": tensor}}).json() == {"result": None}
    assert box.first[0].item() == 1.5
    assert http.post(f"{objects}/box/calls/__getitem__", json={"args": [0]}).json() == {"result": tensor}
    assert http.post(f"{objects}/all/calls/first").json() == {"results": [0, 1, 2, 3]}
    assert http.post(f"{objects}/all/calls/first", json={"rank": 2}).json() == {"result": 2}
    raised, unknown = (http.post(f"{objects}/box/calls/{method}") for method in ("add", "sampel"))
    assert (raised.status_code, unknown.status_code) == (424, 404)
    assert "TypeError" in raised.json()["detail"]
    assert "echo" in unknown.json()["detail"]
    assert http.delete(f"{objects}/box").status_code == 204
    assert list(group.objects()) == ["all"]
