"""Stitch eight 10×5 tensors into one 80×5, and read any of its rows from one process.

Set GPUMUSTER_URL to use a running cluster of 8 GPUs. Otherwise one is simulated.
"""

import os

import torch

import gpumuster as gm

ROWS = [0, 20, 30, 45, 75]


def stitch() -> None:
    me = gm.here()
    table = me.stitch("table", torch.arange(50 * me.rank, 50 * (me.rank + 1)).view(10, 5))
    if me.rank == 0:  # The other ranks take no part.
        print("first column:", table[ROWS].to(me.device)[:, 0].tolist())


with gm.connect() if "GPUMUSTER_URL" in os.environ else gm.local(nodes=2, gpus_per_node=4) as cluster:
    group = cluster.group(gpus=8)
    group.run(stitch)
    table = group.tensor("table")
    print(table)
    print(table[ROWS].tolist())
