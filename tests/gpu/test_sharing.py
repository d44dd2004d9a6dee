"""Sharing GPUs by memory, GPUs that fail, and the use of shards on GPUs."""

import os
import time
from pathlib import Path

import pytest
import torch

import gpumuster as gm
from emulation.machine import is_emulated
from support.programs import script
from support.waiting import eventually

MIB = 1 << 20
TAKES = """
    import sys, torch

    try:
        torch.empty(int(sys.argv[1]) << 20, dtype=torch.uint8, device="cuda")
    except torch.OutOfMemoryError:
        sys.exit(9)
    """


def test_torch_takes_no_more_than_memory_per_rank_in_a_function_and_in_a_command(empty_cluster, tmp_path):
    def can_take(mebibytes):
        try:
            torch.empty(mebibytes * MIB, dtype=torch.uint8, device="cuda")
        except torch.OutOfMemoryError:
            return False
        return True

    group = empty_cluster.group(ranks=2, memory_per_rank=256 * MIB)
    assert len(group.gpus) == 1
    assert (group.run(can_take, 200), group.run(can_take, 300)) == ([True] * 2, [False] * 2)
    own_options = group.options(env={"PYTORCH_CUDA_ALLOC_CONF": "max_split_size_mb:128"})
    command = ["python", script(tmp_path, TAKES)]
    assert group.launch([*command, 200]) == [0, 0]
    assert 9 in own_options.launch([*command, 300])


def test_reading_a_shard_on_a_gpu_counts_as_use(group):
    table, prepared = group.put("table", torch.arange(8), device="cuda"), time.time()
    eventually(lambda: time.time() - max(prepared, group.info().last_used) > 1.5)
    before = group.info().last_used
    assert table[7] == 7
    eventually(lambda: group.info().last_used > before, 10)


def test_no_gpu_is_faulty_until_nvml_says_so_and_then_it_is_given_to_nobody(cluster):
    assert [gpu.fault for gpu in cluster.topology().gpus if gpu.fault] == []
    if not is_emulated():
        return
    gpu = cluster.topology().gpus[-1]
    fault = Path(os.environ["EMULATED_FAULTS"], gpu.uuid)
    try:
        for content, reason in [("3", "3 uncorrectable memory errors"), ("lost", "NVML reports it as lost")]:
            fault.write_text(content)
            eventually(lambda reason=reason: reason in str(cluster.topology()))
            assert cluster.topology().gpus[gpu.id].free == 0
            with pytest.raises(gm.CapacityError, match=reason):
                cluster.group(gpus=[gpu.id], wait=60)
        assert any(reason in finding.detail for finding in cluster.doctor() if finding.level == "problem")
    finally:
        fault.unlink()
        eventually(lambda: not cluster.topology().gpus[gpu.id].fault)
