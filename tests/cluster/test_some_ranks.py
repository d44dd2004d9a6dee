"""Runs on chosen ranks, and options that something cannot follow."""

import base64
import os
import time
import warnings

import cloudpickle
import numpy as np
import pytest
import torch
import torch.distributed as dist

import gpumuster as gm
from support.recovery import add_up_ranks


def rank():
    return gm.here().rank


def test_only_the_chosen_ranks_run_and_their_results_come_in_the_order_given(group, tmp_path):
    def note():
        (tmp_path / str(rank())).touch()
        return rank()

    assert group.options(ranks=[3, 1]).run(note) == [3, 1]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["1", "3"]
    assert group.options(ranks=np.array([2])).options(quiet=True).run(rank) == [2]
    assert group.options(ranks=[2]).options(ranks=None).run(rank) == [0, 1, 2, 3]
    assert group.options(ranks=reversed(range(4))).run(lambda: (rank(), add_up_ranks())) == [
        (r, 10) for r in (3, 2, 1, 0)
    ]


def test_a_queued_run_with_large_values_keeps_its_ranks(group):
    blocker = group.submit(time.sleep, 600)
    run = group.options(ranks=[2, 0]).submit(lambda rows: rows + rank(), torch.zeros(1 << 16))
    assert (run.status, run.info().ranks, blocker.info().ranks) == ("queued", (2, 0), None)
    blocker.cancel()
    group.barrier()
    assert [int(rows[-1]) for rows in run.result()] == [2, 0]


@pytest.mark.parametrize(
    ("ranks", "complaint"),
    [
        ([4], "no rank 4. Its ranks are 0 to 3"),
        ([-1], "no rank -1"),
        ([1, 2, 1], "rank 1 more than once"),
        ([], "empty"),
        *((odd, "whole numbers") for odd in (1, "01", b"\0", [1.0], [True, False], torch.tensor([True]), [[0]])),
    ],
)
def test_bad_ranks_are_refused(group, ranks, complaint):
    with pytest.raises(gm.InvalidError, match=complaint):
        group.options(ranks=ranks)


def test_rest_takes_ranks_for_a_function(group, http):
    def post(**body):
        return http.post(f"/v1/groups/{group.id}/runs?wait=60", json=body)

    function = base64.b64encode(cloudpickle.dumps(lambda: int(os.environ["RANK"]))).decode()
    answer = post(function=function, ranks=[3, 0]).json()
    assert (answer["results"], answer["ranks"]) == ([3, 0], [3, 0])
    for ranks in ([], [4], [0, 0], [1.5], [True], 1):
        assert post(function=function, ranks=ranks).json()["type"].endswith("InvalidError"), ranks
    assert "every rank" in post(command=["true"], ranks=[0]).json()["detail"]


def in_the_background():
    dist.all_reduce(torch.ones(1), async_op=True)


def going_on_regardless():
    try:
        dist.barrier()
    except RuntimeError:
        time.sleep(600)


@pytest.mark.parametrize(
    ("function", "what"),
    [
        (add_up_ranks, "A collective needs ranks 0, 3"),
        (in_the_background, "A collective needs ranks 0, 3"),
        (going_on_regardless, "A collective needs ranks 0, 3"),
        (lambda: torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1)), "A collective needs ranks 0, 3"),
        (lambda: dist.new_group([1, 2]), "Making a process group needs ranks 0, 3"),
        (lambda: dist.new_group([0, 1, 2], use_local_synchronization=True), "Making a process group needs rank 0"),
        (lambda: dist.recv(torch.ones(1), 3), "A send or receive needs rank 3"),
        (lambda: gm.here().stitch("rows", torch.ones(1)), "stitch, put, zeros or load needs ranks 0, 3"),
        (lambda: gm.here().zeros("rows", 4), "stitch, put, zeros or load needs ranks 0, 3"),
    ],
)
def test_what_needs_an_absent_rank_fails_and_says_so(group, function, what):
    with pytest.raises(gm.RankError, match=f"{what}, but this run is only on ranks 1, 2"):
        group.options(ranks=[1, 2], timeout=60).run(function)
    assert group.run(add_up_ranks) == [10] * 4


def test_a_rank_that_is_alone_cannot_receive_from_just_anybody(group):
    with pytest.raises(gm.RankError, match="A send or receive needs ranks 0, 2, 3"):
        group.options(ranks=[1], timeout=60).run(lambda: dist.recv(torch.ones(1)))


def test_the_error_shows_the_line_that_was_waiting(group):
    with pytest.raises(gm.RankError, match=r"(?s)in add_up_ranks.*all_reduce"):
        group.options(ranks=[1]).run(add_up_ranks)


def test_chosen_ranks_can_talk_among_themselves_but_not_in_a_subgroup_with_others(group):
    def make_subgroups():
        dist.subgroups = dist.new_group([1, 2]), dist.new_group([1, 2, 3])

    def talk(which):
        value = torch.tensor([10 * rank()])
        dist.send(value, 2) if rank() == 1 else dist.recv(value, 1)
        dist.all_reduce(value, group=dist.subgroups[which])
        return int(value)

    pair = group.options(ranks=[1, 2], timeout=60)
    group.run(make_subgroups)
    assert pair.run(talk, 0) == [20, 20]
    assert group.run(lambda: gm.here().stitch("rows", torch.tensor([rank()]))[:].tolist())[0] == [0, 1, 2, 3]
    with pytest.raises(gm.RankError, match="A collective needs rank 3,"):
        pair.run(talk, 1)
    group.run(lambda: delattr(dist, "subgroups"))


def test_a_spawns_collectives_go_on_during_a_run_on_some_ranks(group):
    class Adder:
        def add_up(self):
            return add_up_ranks()

    adders = group.spawn(Adder)
    assert group.options(ranks=[1]).run(lambda: adders.add_up()) == [[10] * 4]


def test_a_wait_that_cannot_be_noticed_is_explained_when_the_time_is_up(group):
    with pytest.raises(gm.DeadlineError, match="only on rank 1. If it is waiting for ranks 0, 2, 3"):  # noqa: RUF043
        group.options(ranks=[1], timeout=0.5).run(lambda: dist.group.WORLD.get_group_store().get("from rank 0"))
    assert group.run(add_up_ranks) == [10] * 4
    assert "only on" not in group.diagnose().report


USES = {
    "run": lambda group: group.run(int),
    "submit": lambda group: group.submit(int).result(),
    "launch": lambda group: group.launch(["true"]),
    "spawn": lambda group: group.spawn(list),
    "share": lambda group: group.share("shared", list),
    "barrier": lambda group: group.barrier(),
    "broadcast": lambda group: group.broadcast(torch.ones(1)),
    "zeros": lambda group: group.zeros("zeros", 4),
}


@pytest.mark.parametrize("use", sorted(USES.keys() - {"run", "submit"}))
def test_what_is_on_every_rank_refuses_ranks(group, use):
    with pytest.raises(gm.InvalidError, match="the options choose rank 1"):
        USES[use](group.options(ranks=[1]))
    assert group.tensors() | group.objects() == {}


@pytest.mark.parametrize(
    ("option", "value", "uses"),
    [
        ("env", {"A": 1}, "spawn share"),
        ("working_dir", "/", "spawn share"),
        ("rank", 1, "run submit launch spawn broadcast zeros"),
        ("rank", 0, "run"),
        ("concurrent", True, "run launch"),
        ("retries", 2, "spawn share barrier"),
        ("name", "other", "share"),
    ],
)
def test_an_option_that_is_ignored_gives_a_warning_at_the_users_line(group, option, value, uses):
    for use in uses.split():
        with pytest.warns(UserWarning, match=rf"ignores options\({option}=") as caught:
            USES[use](group.options(**{option: value}))
        assert [(warning.filename, warning.lineno) for warning in caught] == [
            (__file__, USES[use].__code__.co_firstlineno)
        ]


def test_options_that_are_reused_sensibly_give_no_warning(group):
    with warnings.catch_warnings(action="error", category=UserWarning):
        for use in USES.values():
            use(group.options(timeout=60, quiet=True))
        one = group.options(rank=1, ranks=[1])
        assert (one.run(rank), len(one.share("other", list))) == ([1], 0)
        assert group.options(name="warm-up").submit(int).info().name == "warm-up"
