"""`gm.attach()` in jobs that span two hosts."""

import os
import subprocess
import sys

import pytest

from support.programs import BIN, script

JOB = """
    import sys, torch, torch.distributed as dist, gpumuster as gm

    if "fabric" in sys.argv:
        from lightning_fabric import Fabric
        Fabric(accelerator="cpu", devices=2, num_nodes=2).launch()
    me = gm.attach()
    buffer = me.share("buffer", list)
    buffer.extend(range(5 * me.rank, 5 * me.rank + 5))
    table = me.stitch("table", torch.tensor([10 + me.rank]))
    dist.barrier()
    complete = sorted(buffer) == list(range(20))
    print(f"{me.rank} {me.host} {me.local_world_size} {complete} {table[:].tolist()}\\n", end="")
    """


@pytest.mark.parametrize("launcher", ["torchrun", "fabric"])
def test_ranks_on_two_hosts_share_one_buffer_and_one_tensor(rig, tmp_path, launcher):
    path, nodes = script(tmp_path, JOB), []
    for number, host in enumerate((rig.a, rig.b)):
        if launcher == "torchrun":
            where = ["--master-addr", rig.a.address, "--node-rank", str(number)]
            command, env = [BIN / "torchrun", "--nnodes=2", "--nproc-per-node=2", *where, path], {}
        else:  # Fabric makes the process group, so it has to be told the interface.
            command = [sys.executable, path, "fabric"]
            env = {"MASTER_ADDR": rig.a.address, "MASTER_PORT": "29400", "NODE_RANK": str(number)}
            env["GLOO_SOCKET_IFNAME"] = "wlan0"
        nodes.append(
            subprocess.Popen([*host.prefix, *command], env=os.environ | env, stdout=subprocess.PIPE, text=True)
        )
    try:
        lines = sorted(line for node in nodes for line in node.communicate(timeout=150)[0].splitlines())
    finally:
        for node in nodes:
            node.terminate()
    assert lines == [f"{rank} node-{'aabb'[rank]} 2 True [10, 11, 12, 13]" for rank in range(4)]
    assert [node.returncode for node in nodes] == [0, 0]
