"""Stitch eight 10×5 tensors into one 80×5 inside a plain SLURM job, and read its rows from one process.

srun --nodes 2 --ntasks-per-node 4 --gres gpu:4 python examples/gather_rows_srun.py
"""

import torch

import gpumuster as gm

me = gm.attach()
table = me.stitch("table", torch.arange(50 * me.rank, 50 * (me.rank + 1)).view(10, 5))
print(f"rank {me.rank}: node {me.node}, local rank {me.local_rank} of {me.local_world_size}, GPUs {me.gpus}")

if me.rank == 0:  # The other ranks have finished by now. Their rows stay readable until this one has too.
    print(table[[0, 20, 30, 45, 75]].to(me.device).tolist())
