"""See every GPU of a cluster from one function, take some, and run collectives on them.

Set GPUMUSTER_URL to use a running cluster of 8 GPUs. Otherwise one is simulated.
"""

import os

import torch
import torch.distributed as dist

import gpumuster as gm


def add_up_gpu_ids() -> int:
    me = gm.here()
    total = torch.tensor(me.gpus, device=me.device)
    dist.all_reduce(total)
    return int(total)


with gm.connect() if "GPUMUSTER_URL" in os.environ else gm.local(nodes=2, gpus_per_node=4) as cluster:
    topology = cluster.topology()
    for node in topology.nodes:
        print(f"node {node.id} has GPUs {[gpu.id for gpu in node.gpus]}")

    with cluster.group(gpus=4) as group:
        print("all_reduce:", group.all_reduce([torch.tensor([rank + 1]) for rank in range(4)]))
        print("all_gather:", group.all_gather([torch.full((rank,), rank) for rank in range(4)]))

    with cluster.group(gpus=[1, 2, 6]) as group:
        print("GPUs 1, 2 and 6 add up to", group.run(add_up_gpu_ids))
