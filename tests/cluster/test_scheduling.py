"""Choosing GPUs, queueing for them, and keeping them."""

import builtins
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch

import gpumuster as gm
from support.programs import pointing_at, script, start_python
from support.waiting import eventually, is_running


def ray_gpu():
    import ray

    return gm.here().node, *map(int, ray.get_gpu_ids())


def has_imported_torch(pid):
    with suppress(OSError):
        return "libtorch_python" in Path(f"/proc/{pid}/maps").read_text()


def test_the_topology_prints_as_a_table_that_shows_holders_and_simulation(cluster, group):
    topology = cluster.topology()
    assert [gpu.free for gpu in topology.gpus] == [1, 1, 0, 0, 0, 0, 1, 1]
    assert str(topology).count("group shared") == 4
    assert "8 GPUs on 2 nodes, 8 of them simulated" in str(topology)


def test_ranks_get_exactly_the_chosen_gpus(group):
    assert group.run(ray_gpu) == [(0, 2), (0, 3), (1, 0), (1, 1)]
    assert group.run(lambda: gm.here().gpus) == [[2], [3], [4], [5]]


def test_a_rank_sees_its_groups_gpus_on_its_node_by_uuid(cluster, group):
    uuids = [gpu.uuid for gpu in cluster.topology().gpus]
    seen = group.run(lambda: os.environ["CUDA_VISIBLE_DEVICES"].split(","))
    assert seen == [uuids[2:4]] * 2 + [uuids[4:6]] * 2


def test_a_dry_run_says_where_or_why_not_and_takes_nothing(cluster, group):
    assert [rank.gpus for rank in cluster.dry_run(gpus=2).ranks] in ([(0,), (1,)], [(6,), (7,)])
    assert [rank.node for rank in cluster.dry_run(gpus=2, strategy="spread").ranks] == [0, 1]
    refused = cluster.dry_run(gpus="all")
    assert not refused.fits
    assert "group 'shared' holds GPUs 2, 3, 4, 5" in refused.reason
    assert len(cluster.groups()) == 1


def test_what_can_never_fit_is_refused_at_once_despite_wait(cluster):
    with pytest.raises(gm.CapacityError, match="Asked for 9 GPUs, but the cluster has 8"):
        cluster.group(gpus=9, wait=600)


def test_a_wait_that_runs_out_says_who_holds_what_and_leaves_nothing(cluster, group, capsys):
    with pytest.raises(gm.CapacityError, match=r"waited 2 s.*group 'shared' holds GPU 2"):
        cluster.group(gpus=[1, 2], wait=2)
    assert "number 1 in the queue" in capsys.readouterr().err
    assert [group.name for group in cluster.groups()] == ["shared"]


def test_a_small_request_cannot_pass_a_large_one_until_that_is_cancelled(cluster, group):
    large, small = cluster.request(gpus=8, wait=600, name="large"), cluster.request(gpus=1, wait=600)
    assert (large.info().place, small.info().place) == (1, 2)
    assert "ahead in the queue: 'large'" in small.info().waiting_for
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(large.wait)
        cluster.find("large").close()
        with pytest.raises(gm.CancelledError):
            waiting.result()
    assert small.wait().run(lambda: "served") == ["served"]


@pytest.mark.slow
def test_over_rest_a_long_wait_is_a_202_and_a_status_to_poll(cluster, http):
    holder = cluster.group(gpus=[0], name="holder")
    queued = http.post("/v1/groups", json={"gpus": [0], "wait": 600})
    assert (queued.status_code, queued.json()["state"], queued.json()["place"]) == (202, "waiting", 1)
    assert "'holder' holds GPU 0" in queued.json()["waiting_for"]
    holder.close()
    assert http.get(queued.headers["Location"], params={"wait": 60}).json()["state"] == "ready"


@pytest.mark.slow
def test_a_killed_clients_group_goes_with_its_lease_and_a_detached_one_stays(cluster, tmp_path):
    source = """
        import os, time, gpumuster as gm
        cluster = gm.connect()
        cluster.group(gpus=[1], name="kept", ttl=2, detach=True)
        group = cluster.group(gpus=[0], name="leased", ttl=2)
        time.sleep(5)  # Longer than the lease, which has to be renewed meanwhile.
        print(*group.run(os.getpid))
        time.sleep(600)
        """
    client = start_python(script(tmp_path, source), env=pointing_at(cluster))
    rank, leased = int(client.stdout.readline()), cluster.find("leased")
    client.send_signal(signal.SIGKILL)
    client.communicate()
    eventually(lambda: cluster.topology().gpus[0].free == 1)
    assert not is_running(rank)
    with pytest.raises(gm.NotFoundError, match="lease of 2 s ran out"):
        leased.info()
    assert cluster.find("kept").info().state == "ready"


@pytest.mark.slow
def test_a_rest_group_ends_after_its_ttl(http):
    group = http.post("/v1/groups", json={"gpus": [0], "ttl": 1}).headers["Location"]
    assert http.post(f"{group}/renew").status_code == 204
    eventually(lambda: http.get(group).status_code == 404)


@pytest.mark.slow
def test_the_next_group_gets_a_waiting_process_and_sees_nothing_of_the_last(cluster):
    def mark():
        builtins.marked = os.environ["MARKED"] = "yes"
        gm.here().stitch("table", torch.ones(2))
        print("marked")
        return os.getpid()

    def look():
        return hasattr(builtins, "marked"), "MARKED" in os.environ, os.getpid()

    with cluster.group(gpus=[0], name="again") as first:
        first.run(mark)
        known = set(psutil.pids())
    ready = eventually(lambda: {pid for pid in psutil.pids() if pid not in known and has_imported_torch(pid)})
    with cluster.group(gpus=[0], name="again") as second:
        assert second.run(look) == [(False, False, *ready)]
        assert (second.tensors(), second.logs()) == ({}, "")


@pytest.mark.slow
def test_ranks_with_a_fraction_share_one_gpu_even_across_groups(cluster):
    first = cluster.group(ranks=2, gpus_per_rank=0.25)
    (gpu,) = first.gpus
    assert cluster.topology().gpus[gpu].free == 0.5
    second = cluster.group(ranks=1, gpus_per_rank=0.5)
    assert first.run(ray_gpu) + second.run(ray_gpu) == [divmod(gpu, 4)] * 3
    second.close()
    assert (first.info().backend, first.all_reduce([1, 2]).item()) == ("gloo", 3)


def test_a_cpu_only_group_sees_no_gpu_and_gets_its_threads(cluster):
    group = cluster.group(ranks=2, ranks_per_node=1, cpus_per_rank=2)

    def look():
        return gm.here().node, gm.here().gpus, os.environ["CUDA_VISIBLE_DEVICES"], torch.get_num_threads()

    assert group.run(look) == [(0, [], "", 2), (1, [], "", 2)]
    assert "holds 4 CPUs" in cluster.dry_run(ranks=2, cpus_per_rank=cluster.topology().nodes[0].cpus).reason


@pytest.mark.slow
def test_an_uneven_layout_has_the_right_variables(empty_cluster):
    group = empty_cluster.group(gpus=[3, 4, 5, 6])
    names = ("RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "WORLD_SIZE")
    assert group.run(lambda: "".join(map(os.environ.get, names))) == ["00104", "10314", "21314", "32314"]
    assert group.run(lambda: (gm.here().local_rank, gm.here().local_world_size)) == [(0, 1), (0, 3), (1, 3), (2, 3)]
