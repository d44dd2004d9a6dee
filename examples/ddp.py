"""A plain DistributedDataParallel script that knows nothing of gpumuster. These two give the same loss:

torchrun --nproc-per-node 4 examples/ddp.py
cluster.group(gpus=4).launch(["python", "examples/ddp.py"])
"""

import os

import torch
import torch.distributed as dist

device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
rank, world_size = dist.get_rank(), dist.get_world_size()

torch.manual_seed(0)
inputs = torch.randn(256, 8)
targets = inputs @ torch.randn(8, 1)
inputs, targets = inputs[rank::world_size].to(device), targets[rank::world_size].to(device)

model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1).to(device))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
for _ in range(20):
    optimizer.zero_grad()
    loss = torch.nn.functional.mse_loss(model(inputs), targets)
    loss.backward()
    optimizer.step()

dist.all_reduce(total := loss.detach())
if rank == 0:
    print(f"loss {total.item() / world_size:.9f}")
dist.barrier()
dist.destroy_process_group()
