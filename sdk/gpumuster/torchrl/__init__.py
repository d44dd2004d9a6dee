"""A TorchRL replay buffer whose items lie on all nodes of a group, and which any process adds to and samples from.

>>> from gpumuster.torchrl import replay_buffer
>>> buffer = replay_buffer(group, "replay", 1000, TensorDict(observation=torch.zeros(4)), batch_size=8)
>>> slots = buffer.extend(TensorDict(observation=torch.rand(100, 4), batch_size=[100]))
>>> buffer.sample()["observation"].shape
torch.Size([8, 4])
"""

try:
    import torchrl  # noqa: F401
except ModuleNotFoundError as error:
    if error.name != "torchrl":
        raise
    raise ModuleNotFoundError(
        'gpumuster.torchrl needs TorchRL, which is not installed here. Run "pip install torchrl" on every machine '
        "that uses it.",
        name=error.name,
    ) from None

from gpumuster.torchrl._making import replay_buffer

__all__ = ["replay_buffer"]
