"""`gm.attach()` under torchrun, on this machine's GPUs."""

import json
import os

import pytest
import torch

from support.gpus import need_local_gpus
from support.programs import BIN, output_of, script

SOURCE = """
    import json, os, torch, torch.distributed as dist, gpumuster as gm

    class Buffer:
        def __init__(self):
            self.items = torch.arange(3, device="cuda")

        def sample(self):
            return self.items + 1

    local_rank = int(os.environ["LOCAL_RANK"])
    {setup}
    me = gm.attach()
    buffer = me.share("buffer", Buffer)
    table = me.stitch("table", torch.full((1,), me.rank, device=me.device))
    total = buffer.sample().to(me.device)
    dist.all_reduce(total)
    found = [[device.index for device in me.devices], table.local.device.index, total.tolist(), table[:].tolist()]
    print(json.dumps([me.rank, *found]) + "\\n", end="")
    """


def attach(tmp_path, setup):
    """The devices of each of two ranks."""
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "=lo"}
    alone = ["--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2]
    printed = output_of(BIN / "torchrun", *alone, script(tmp_path, SOURCE.format(setup=setup)), env=env)
    ranks = sorted(json.loads(line) for line in printed.splitlines() if line.startswith("["))
    assert [rank[2:] for rank in ranks] == [[rank[1][0], [2, 4, 6], [0, 1]] for rank in ranks]
    return [rank[1] for rank in ranks]


@pytest.mark.parametrize(
    ("setup", "firsts"),
    [
        ("", [0, 1]),
        ('dist.init_process_group("nccl")', [0, 1]),
        ('torch.cuda.set_device(1 - local_rank); dist.init_process_group("nccl")', [1, 0]),
        ('dist.init_process_group("nccl", device_id=torch.device("cuda", 2 - local_rank))', [2, 1]),
    ],
    ids=["nothing", "a group", "a device", "a bound group"],
)
def test_with_fewer_processes_than_gpus_a_ranks_device_is_the_one_that_its_script_uses(tmp_path, setup, firsts):
    need_local_gpus(3)
    first, second = attach(tmp_path, setup)
    assert [first[0], second[0]] == firsts
    assert len(first) == len(second) == len({*first, *second}) / 2 == torch.cuda.device_count() // 2


def test_two_processes_on_one_gpu_share_it_through_gloo(tmp_path):
    assert attach(tmp_path, 'os.environ["CUDA_VISIBLE_DEVICES"] = "0"') == [[0], [0]]
