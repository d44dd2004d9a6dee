"""`gpumuster serve --ray-address`, on a Ray cluster that another job uses too."""

import json
import subprocess

import pytest

import gpumuster as gm
from support.programs import script, start_python
from support.servers import Serve, plain_ray
from support.waiting import eventually

OTHER_JOB = """
    import json, sys, ray

    ray.init(log_to_driver=False, _node_ip_address="127.0.0.1")

    @ray.remote(num_gpus=1)
    class Holder:
        def gpu(self):
            return int(ray.get_gpu_ids()[0])

    held = {}

    def take(seconds=60):
        actor = Holder.remote()
        try:
            gpu = ray.get(actor.gpu.remote(), timeout=seconds)
        except ray.exceptions.GetTimeoutError:
            return ray.kill(actor)
        held[gpu] = actor
        return gpu

    def give(gpu):
        ray.kill(held.pop(gpu))

    def free():
        return ray.available_resources().get("GPU", 0)

    for line in sys.stdin:
        print(json.dumps(eval(line)))
    """


def ray_gpu():
    import ray

    return int(ray.get_gpu_ids()[0])


@pytest.fixture(scope="module")
def ray_env(tmp_path_factory):
    with plain_ray(tmp_path_factory.mktemp("ray"), gpus=4) as env:
        yield env


@pytest.fixture
def other_job(ray_env, tmp_path):
    with start_python(script(tmp_path, OTHER_JOB), env=ray_env, stdin=subprocess.PIPE) as job:

        def do(command):
            print(command, file=job.stdin, flush=True)
            return json.loads(job.stdout.readline())

        eventually(lambda: do("free()") == 4)
        yield do


def serve(folder, env, *options):
    return Serve(folder, "--ray-address", env["RAY_ADDRESS"], *options, env=env)


def test_a_selection_gets_exactly_its_gpus_while_another_job_holds_one(ray_env, other_job, tmp_path):
    assert [other_job("take()"), other_job("take()"), other_job("give(0)")] == [0, 1, None]
    with serve(tmp_path, ray_env) as server, server.connect() as cluster:
        eventually(lambda: cluster.topology().nodes[0].foreign_gpus == 1)
        assert "Other Ray jobs hold 1 GPU on node 0" in str(cluster.topology())
        with cluster.group(gpus=[0, 3]) as group:
            assert group.run(ray_gpu) == [0, 3]
            assert other_job("take()") == 2
            assert other_job("take(3)") is None
            assert cluster.topology().nodes[0].foreign_gpus == 2
            other_job("give(2)")
        eventually(lambda: other_job("free()") == 3)
        eventually(lambda: cluster.topology().nodes[0].foreign_gpus == 1)

        with pytest.raises(gm.CapacityError, match=r"other Ray jobs hold 1 GPU on node 0 \(GPU 1\)"):
            cluster.group(gpus=[1])
        with cluster.group(gpus=3) as group:
            assert group.run(ray_gpu) == [0, 2, 3]
        queued = cluster.request(gpus=[1], wait=600)

        def is_queued_behind_the_other_job():
            """It is "starting" until the service has first found out, by trying, which GPUs other jobs hold."""
            info = queued.info()
            assert info.state in ("starting", "waiting")
            return (info.state, info.place) == ("waiting", 1) and "on node 0 (GPU 1)" in info.waiting_for

        eventually(is_queued_behind_the_other_job)
        other_job("give(1)")
        assert queued.wait().run(ray_gpu) == [1]


def test_an_idle_slot_goes_back_to_ray_after_the_keep_warm_time(ray_env, other_job, tmp_path):
    with serve(tmp_path, ray_env, "--keep-warm", 6) as server, server.connect() as cluster:
        cluster.group(gpus=1).close()
        assert other_job("free()") == 3
        assert [gpu.free for gpu in cluster.topology().gpus] == [1] * 4
        eventually(lambda: other_job("free()") == 4)


def test_stopping_the_server_leaves_that_cluster_and_its_groups_for_the_next(ray_env, other_job, tmp_path):
    with serve(tmp_path, ray_env) as server, server.connect() as cluster:
        cluster.group(gpus=[2], name="kept", detach=True).put("table", [[1, 2], [3, 4]])
    assert other_job("free()") == 3
    with serve(tmp_path, ray_env) as server, server.connect() as cluster, cluster.find("kept") as group:
        assert group.tensor("table")[[1]].tolist() == [[3, 4]]
        assert group.run(ray_gpu) == [2]
    eventually(lambda: other_job("free()") == 4)
