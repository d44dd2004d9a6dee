"""Models whose every value tells which version it is from."""

import torch


class Policy(torch.nn.Module):
    """It has tied weights, buffers, a scalar, an empty tensor, strides and five dtypes."""

    def __init__(self, width=8):
        super().__init__()
        self.words = torch.nn.Embedding(width, width)
        self.head = torch.nn.Linear(width, width)
        self.head.weight = self.words.weight
        self.norm = torch.nn.BatchNorm1d(3)
        self.half_precision = torch.nn.Parameter(torch.rand(5, 3).bfloat16().T)
        self.register_buffer("mask", torch.rand(7) > 0.5)
        self.register_buffer("phase", torch.rand(2, dtype=torch.complex128))
        self.register_buffer("nothing", torch.zeros(0, 4))


def stamped(model, number):
    """Its `state_dict`, with `number` in each value that can hold it."""
    state = model.state_dict()
    for tensor in _stamps(state):
        tensor.fill_(number)
    return state


def stamp_of(model):
    """The number in all of those values. It fails if they differ."""
    ends = {float(end) for tensor in _stamps(model.state_dict()) for end in tensor.float().aminmax()}
    assert len(ends) == 1, ends
    return int(ends.pop())


def _stamps(state):
    return [tensor for tensor in state.values() if tensor.dtype in (torch.float32, torch.int64) and tensor.numel()]
