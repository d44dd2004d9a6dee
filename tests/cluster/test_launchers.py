"""Unchanged scripts under `group.launch`."""

import os
import re

import pytest

from support.programs import BIN, EXAMPLES, output_of, script


@pytest.mark.slow
def test_ddp_gives_the_same_loss_as_under_torchrun(group):
    run = group.launch(["python", EXAMPLES / "ddp.py"], wait=False)
    assert run.result() == [0] * 4
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    alone = ["--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "4"]
    expected = output_of(BIN / "torchrun", *alone, EXAMPLES / "ddp.py", env=env).strip()
    assert re.fullmatch(r"loss 0\.\d{9}", expected)
    assert f"[rank 0] {expected}\n" in run.logs()


@pytest.mark.slow
def test_fabric_numbers_its_ranks_rightly_on_two_nodes(group, tmp_path):
    source = """
        import torch
        from lightning_fabric import Fabric

        fabric = Fabric(accelerator="cpu", devices=2, num_nodes=2, strategy="ddp")
        fabric.launch()
        total = fabric.all_reduce(torch.tensor(fabric.global_rank), reduce_op="sum")
        print("place", fabric.global_rank, fabric.node_rank, fabric.local_rank, int(total))
        fabric.barrier()
        """
    run = group.launch(["python", script(tmp_path, source)], wait=False)
    assert run.result() == [0] * 4
    places = sorted(line for line in run.logs().splitlines() if "] place" in line)
    assert places == [f"[rank {rank}] place {rank} {rank // 2} {rank % 2} 6" for rank in range(4)]
