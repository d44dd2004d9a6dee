"""Code behaves on a rank as it does in its script. A script takes seconds to start, so each checks several things."""

import sys
import textwrap
import threading

import pytest

import gpumuster as gm
from support.programs import output_of, pointing_at, script

PREAMBLE = """
import __main__, io, multiprocessing, os, pickle, sys, warnings
import torch, gpumuster as gm

group = gm.connect().find("shared")


def on_rank_0(function, *args):
    return group.run(lambda: function(*args) if gm.here().rank == 0 else None)[0]


def saved(value):
    file = io.BytesIO()
    torch.save(value, file)
    return file.getvalue()


def loaded(data):
    return torch.load(io.BytesIO(data), weights_only=False)
"""


@pytest.fixture
def run_script(cluster, group, tmp_path):
    def run(source, *arguments):
        path = script(tmp_path, PREAMBLE + textwrap.dedent(source))
        return output_of(sys.executable, path, *arguments, env=pointing_at(cluster), cwd=tmp_path)

    return run


def test_a_run_finds_the_scripts_definitions_globals_and_arguments(run_script):
    source = """
        import argparse, inspect, sqlite3

        SCALE = 2

        class Net(torch.nn.Module):
            def forward(self, x):
                return x * SCALE
            def connect(self):
                global connection
                connection = sqlite3.connect(":memory:")
                return self

        class Unmentioned(torch.nn.Module):
            def forward(self, x):
                return x + OFFSET

        OFFSET = 5
        assert type(loaded(on_rank_0(lambda: saved(Net())))) is Net
        assert on_rank_0(lambda data: loaded(data)(1), saved(Unmentioned())) == 6
        assert on_rank_0(lambda: getattr(__main__, "OFFSET")) == 5
        assert "x * SCALE" in on_rank_0(lambda: inspect.getsource(Net))
        assert on_rank_0(lambda: torch.compile(Net(), backend="eager", fullgraph=True)(torch.ones(1)).item()) == 2

        back = on_rank_0(lambda: Net().connect())
        SCALE = 3
        assert type(back) is Net and back(1) == Net()(1) == 3

        def build():
            global lasting_model
            lasting_model = Net()

        group.run(build)
        assert group.run(lambda: lasting_model(gm.here().rank)) == [0, 3, 6, 9]

        steps = 0
        def step():
            global steps
            steps += 1
            return steps

        with warnings.catch_warnings(record=True) as caught:
            assert [group.run(step)[0], group.run(step)[0]] == [1, 1]
        assert "gm.here().state" in str(caught[0].message) and caught[0].filename == __file__

        def tune():
            torch.backends.cudnn.benchmark = True
            chosen, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, False
            return chosen

        assert group.run(tune) == [True] * 4

        def parse():
            parser = argparse.ArgumentParser()
            parser.add_argument("--rate", type=float)
            return parser.parse_args().rate

        assert group.run(parse) == [0.5] * 4

        weights = torch.ones(2)
        weights.unit = "kg"
        assert on_rank_0(lambda tensor: tensor, weights).unit == "kg"

        os.remove(__file__)
        assert on_rank_0(lambda: (hasattr(__main__, "__file__"), __file__)) == (False, __file__)
    """
    run_script(source, "--rate", "0.5")
    run_script("assert group.run(lambda: lasting_model(1)) == [3] * 4")


def test_children_of_a_rank_find_the_scripts_definitions(run_script):
    run_script("""
        from dataclasses import dataclass
        from torch.utils.data import DataLoader, Dataset

        FIRST = 10
        unrelated = torch.zeros(1).expand(1 << 40)
        offset = None

        @dataclass
        class Batch:
            rows: list

        class Rows(Dataset):
            def __len__(self):
                return 4
            def __getitem__(self, index):
                return FIRST + index + shift

        def collate(rows):
            return Batch(rows)

        def load(method):
            global shift
            shift = 100
            return list(DataLoader(Rows(), 2, num_workers=1, collate_fn=collate, multiprocessing_context=method))

        for method in ("fork", "spawn"):
            assert on_rank_0(load, method) == [Batch([110, 111]), Batch([112, 113])]

        def start(value):
            globals()["offset"] = value

        def add(number):
            return number + offset

        def in_pool(method):
            with multiprocessing.get_context(method).Pool(1, start, [5]) as pool:
                return pool.map_async(add, [1, 2]).get(60)

        def in_grandchild(method):
            from concurrent.futures import ProcessPoolExecutor
            with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as children:
                return children.submit(in_pool, method).result(60)

        assert on_rank_0(in_pool, "forkserver") == on_rank_0(in_grandchild, "spawn") == [6, 7]
    """)


def test_state_lasts_and_is_shared_by_runs_and_objects(group):
    group.run(lambda: gm.here().state.update(seen=gm.here().rank))
    assert group.share("reader", lambda: [gm.here().options(rank=1).state["seen"]])[0] == 0
    assert group.run(lambda: gm.here().state.pop("seen")) == [0, 1, 2, 3]


def test_what_cannot_be_sent_is_named_before_anything_runs(group):
    settings = {"guard": threading.Lock()}

    def train(options):
        gm.here().state["has_run"] = True

    for start in (group.run, group.spawn):
        with pytest.raises(gm.InvalidError, match=r"cannot be pickled.*argument 'options', in options\['guard'\]"):
            start(train, settings)
    assert group.run(lambda: "has_run" in gm.here().state) == [False] * 4
    with pytest.raises(gm.RankError, match=r"result cannot be pickled.* at \['guard'\]"):
        group.run(lambda: {"guard": threading.Lock()})


def test_a_living_object_keeps_its_code_and_shares_the_groups_globals(run_script):
    run_script("""
        STEP = 1

        class Net(torch.nn.Module):
            width = 1
            def forward(self, x):
                return x + STEP * self.width

        def twice(x):
            return Net()(Net()(x))

        class Keeper:
            def __init__(self):
                self.net = Net()
                Net.width = 10
            def takes(self, net):
                return type(net) is type(self.net), self.net(0)
            def save(self):
                return saved(self.net)
            def in_pool(self, method):
                with multiprocessing.get_context(method).Pool(1) as pool:
                    return pool.apply_async(twice, [0]).get(60)
            def count(self):
                global visits
                visits += 1

        def begin():
            global visits
            visits = 100

        keeper = group.share("keeper", Keeper)
        STEP, Net.width = 2, 3
        assert group.run(twice, 0) == [12] * 4
        assert keeper.takes(Net()) == (True, 10)
        assert keeper.in_pool("fork") == keeper.in_pool("spawn") == 20
        assert type(loaded(keeper.save())) is Net and Net.width == 3
        assert group.share("later", Keeper).takes(Net()) == (True, 20)
        assert keeper.takes(Net()) == (True, 10)

        group.run(begin)
        keeper.count()
        assert group.run(lambda: visits) == [101, 100, 100, 100]
    """)
