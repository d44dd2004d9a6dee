"""Four ranks on eight GPUs, each knowing its GPUs and how many ranks share its node.

Set GPUMUSTER_URL to use a running cluster of 8 GPUs. Otherwise one is simulated.
"""

import os

import torch

import gpumuster as gm


def split_model() -> str:
    me = gm.here()
    first, second = me.devices
    hidden = torch.nn.Linear(8, 16, device=first)(torch.ones(8, device=first))
    torch.nn.Linear(16, 1, device=second)(hidden.to(second))
    return f"rank {me.rank}: GPUs {me.gpus}, local world size {me.local_world_size}"


with gm.connect() if "GPUMUSTER_URL" in os.environ else gm.local(nodes=2, gpus_per_node=4) as cluster:
    print(*cluster.group(gpus=8, gpus_per_rank=2).run(split_model), sep="\n")
