"""The contenders that train a table with Adagrad. Those on two nodes are made on both ranks, each with its half."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.distributed.rpc as rpc

import gpumuster as gm
from benchmarks.data import COLUMNS, ROWS

LEARNING_RATE, EPSILON = 0.1, 1e-10  # The second is torch's default.
HALF = ROWS // 2


@dataclass(frozen=True)
class Trainer:
    step: Callable[[torch.Tensor], None]
    """A whole training step on the rows with these numbers."""
    weights: Callable[[], torch.Tensor]
    """The rows that this process holds, as they are now."""


def backward(rows: torch.Tensor) -> None:
    """The rows are their own gradient, so no model's time is counted, and a wrong lookup shows in the table too."""
    rows.backward(rows.detach())


def _usual_step(embedding: torch.nn.Module, optimizer: torch.optim.Optimizer) -> Callable[[torch.Tensor], None]:
    def step(numbers: torch.Tensor) -> None:
        backward(embedding(numbers))
        optimizer.step()
        optimizer.zero_grad()

    return step


def ours(table: gm.ShardedTensor, *, collective: bool = False) -> Trainer:
    embedding = gm.nn.Embedding(table)
    # A collective step takes the mean of the ranks' gradients. With epsilon divided too, rows move as for the sum.
    epsilon = EPSILON / dist.get_world_size() if collective else EPSILON
    optimizer = gm.optim.Adagrad([embedding], lr=LEARNING_RATE, eps=epsilon, collective=collective)
    return Trainer(_usual_step(embedding, optimizer), lambda: table.local)


def plain_torch(whole: torch.Tensor) -> Trainer:
    embedding = torch.nn.Embedding.from_pretrained(whole.clone(), freeze=False, sparse=True)
    optimizer = torch.optim.Adagrad(embedding.parameters(), lr=LEARNING_RATE)
    return Trainer(_usual_step(embedding, optimizer), embedding.weight.detach)


_served, _squares = torch.empty(0), torch.empty(0)  # This rank's half of the parameter server, and Adagrad's sums.


def _look_up(numbers: torch.Tensor) -> torch.Tensor:
    return _served.index_select(0, numbers)


def _update(numbers: torch.Tensor, gradients: torch.Tensor) -> None:
    """Adagrad on dense rows, which is faster than `torch.optim.Adagrad` on a sparse gradient."""
    distinct, places = numbers.unique(return_inverse=True)
    summed = torch.zeros(len(distinct), COLUMNS).index_add_(0, places, gradients)
    squares = _squares.index_select(0, distinct).addcmul_(summed, summed)
    _squares.index_copy_(0, distinct, squares)
    _served.index_add_(0, distinct, summed.div_(squares.sqrt_().add_(EPSILON)), alpha=-LEARNING_RATE)


def parameter_server(half: torch.Tensor) -> Trainer:
    """Rank 0 steps. For the lookup and for the update it asks rank 1 first, and does its own part meanwhile."""
    global _served, _squares
    _served, _squares = half.clone(), torch.zeros_like(half)

    def step(numbers: torch.Tensor) -> None:
        is_far = numbers >= HALF
        near, far = (~is_far).nonzero().flatten(), is_far.nonzero().flatten()
        near_numbers, far_numbers = numbers[near], numbers[far] - HALF
        looking_up = rpc.rpc_async(1, _look_up, (far_numbers,))
        rows = torch.empty(len(numbers), COLUMNS).index_copy_(0, near, _look_up(near_numbers))
        rows.index_copy_(0, far, looking_up.wait()).requires_grad_()
        backward(rows)
        updating = rpc.rpc_async(1, _update, (far_numbers, rows.grad.index_select(0, far)))
        _update(near_numbers, rows.grad.index_select(0, near))
        updating.wait()

    return Trainer(step, lambda: _served)


def has_torchrec() -> bool:
    try:
        import torchrec  # noqa: F401
    except (ImportError, OSError):  # The second, if FBGEMM's library was built for another torch.
        return False
    return True


def torchrec_by_rows(half: torch.Tensor, *, bags: bool) -> Trainer:
    """Both ranks step. Its Adagrad is fused into the backward pass, and leaves no gradient to clear.

    With `bags`, each row is a bag of one, which takes other kernels and other collectives.
    """
    import torchrec
    from fbgemm_gpu.split_embedding_configs import EmbOptimType
    from torchrec.distributed import DistributedModelParallel, comm_ops, sharding_plan
    from torchrec.distributed.embedding import EmbeddingCollectionSharder
    from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
    from torchrec.distributed.types import ShardingPlan

    comm_ops.set_gradient_division(False)  # The ranks' gradients are added up, as those of one batch are.
    fused = {"optimizer": EmbOptimType.EXACT_ADAGRAD, "learning_rate": LEARNING_RATE, "eps": EPSILON}
    table = {"name": "table", "num_embeddings": ROWS, "embedding_dim": COLUMNS, "feature_names": ["rows"]}
    if bags:
        module = torchrec.EmbeddingBagCollection([torchrec.EmbeddingBagConfig(**table)], device=torch.device("meta"))
        sharder = EmbeddingBagCollectionSharder(fused_params=fused)
    else:
        module = torchrec.EmbeddingCollection([torchrec.EmbeddingConfig(**table)], device=torch.device("meta"))
        sharder = EmbeddingCollectionSharder(fused_params=fused)
    by_rows = {"table": sharding_plan.row_wise(compute_kernel="fused")}
    plan = sharding_plan.construct_module_sharding_plan(
        module, by_rows, sharder=sharder, local_size=1, world_size=dist.get_world_size(), device_type="cpu"
    )
    model = DistributedModelParallel(
        module, device=torch.device("cpu"), plan=ShardingPlan({"": plan}), sharders=[sharder]
    )

    def weights() -> torch.Tensor:
        (sharded,) = model.state_dict().values()
        return sharded.local_tensor()

    def step(numbers: torch.Tensor) -> None:
        lengths = torch.ones_like(numbers) if bags else torch.tensor([len(numbers)])
        found = model(torchrec.KeyedJaggedTensor(["rows"], numbers, lengths=lengths))
        backward(found.values() if bags else found["rows"].values())

    weights().copy_(half)
    return Trainer(step, weights)
