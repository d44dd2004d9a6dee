"""A notebook's and a script's own code, with its tensors on GPUs."""

import pytest
import torch

import gpumuster as gm
from support.kernels import Kernel, drive_the_example
from support.programs import pointing_at


def test_a_tensor_from_a_gpu_keeps_its_attributes_and_its_memory_format(group):
    def make():
        images = torch.arange(120.0).view(2, 3, 4, 5).contiguous(memory_format=torch.channels_last).to(gm.here().device)
        images.scale = torch.tensor([2.0], device=images.device)
        return images

    back = group.run(make)[1]
    assert back.is_contiguous(memory_format=torch.channels_last) and back.flatten().tolist() == list(range(120))
    assert (back.device.type, back.scale.device.type, back.scale.item()) == ("cpu", "cpu", 2)


def test_the_example_notebook_trains_under_nccl(empty_cluster, gpu_count, tmp_path):
    if gpu_count < 2:
        pytest.skip("needs two GPUs")
    with Kernel(tmp_path, pointing_at(empty_cluster)) as kernel:
        drive_the_example(kernel)
