"""Making sharded tensors and gathering their rows."""

import pickle
import sys

import numpy as np
import psutil
import pytest
import safetensors.torch
import torch
import torch.distributed as dist

import gpumuster as gm
from support.programs import output_of, pointing_at, script
from support.values import DTYPES, bits, counting, random_bits


def stitched(group, whole, lengths, name="table"):
    return group.run(lambda: gm.here().stitch(name, whole.split(lengths)[gm.here().rank]))[0]


def test_uneven_shards_look_like_one_tensor_to_every_reader(group):
    whole = counting(10, 2)
    table = stitched(group, whole, [3, 3, 3, 1])
    assert [(shard.node, shard.start, shard.stop) for shard in table.shards] == [
        (0, 0, 3),
        (0, 3, 6),
        (1, 6, 9),
        (1, 9, 10),
    ]

    def read():
        seen = gm.here().tensor("table")
        return seen.shape, seen[[9, 0, 9]].tolist()

    assert group.run(read) == [((10, 2), whole[[9, 0, 9]].tolist())] * 4
    assert torch.equal(group.tensor("table")[[9, 0, 9]], whole[[9, 0, 9]])


@pytest.mark.parametrize("lengths", [[0, 5, 0, 2], [0, 0, 7, 0], [7, 0, 0, 0]], ids=str)
@pytest.mark.parametrize("trailing", [(), (3,), (2, 3, 2), (0,)], ids=str)
@pytest.mark.filterwarnings("ignore:A list that holds lists")
def test_shards_may_be_empty_and_rows_of_any_shape(group, lengths, trailing):
    whole = counting(7, *trailing)
    table = stitched(group, whole, lengths)
    for rows in ([6, 0, 3, 3], [], [[1, 2], [6, 5]]):
        assert bits(table[rows]) == bits(whole[torch.tensor(rows, dtype=torch.int64)])


def test_every_dtype_comes_back_bit_for_bit(group):
    for dtype in DTYPES:
        whole = random_bits((11, 3), dtype)
        expected = bits(torch.stack([whole[10], whole[0], whole[5]]))
        assert bits(group.put(f"put-{dtype}", whole)[[10, 0, 5]]) == expected
        assert bits(stitched(group, whole, [1, 4, 2, 4], f"stitched-{dtype}")[[10, 0, 5]]) == expected


@pytest.mark.slow
def test_2049_rows_of_one_mebibyte_are_stored_and_gathered_whole(group):
    table = group.zeros("large", (2049, 1 << 17), torch.int64)

    def fill():
        shard = table.shards[gm.here().rank]
        torch.arange(shard.start << 17, shard.stop << 17, out=table.local.view(-1))

    group.run(fill)
    for start, part in enumerate(table[:].split(1)):
        assert torch.equal(part[0], torch.arange(start << 17, (start + 1) << 17))


def test_a_large_batch_keeps_its_order(group):
    whole = counting(50_000, 16)
    rows = torch.randint(-50_000, 50_000, (30_000,), generator=torch.Generator().manual_seed(0))
    assert torch.equal(group.put("table", whole)[rows], whole[rows])


def test_one_rank_reads_while_the_others_wait_or_compute(group, tmp_path):
    table = group.put("table", counting(8, 2))
    done = tmp_path / "done"

    def work():
        rows = None
        if gm.here().rank == 0:
            rows = table[[7, 2, 4]].tolist()
            done.touch()
        while gm.here().rank == 3 and not done.exists():
            pass
        dist.barrier()
        return rows

    assert group.run(work)[0] == [[14, 15], [4, 5], [8, 9]]


def test_a_reader_maps_its_own_node_and_no_other(group):
    table = group.put("table", counting(8, 2))

    def mapped():
        table[:]
        with open("/proc/self/maps") as maps:  # noqa: PTH123
            return sum(f"gpumuster-{table._table.entry.generation}" in line for line in maps)

    assert group.run(mapped) == [1] * 4


def test_a_bad_index_is_named_and_the_tensor_stays_usable(group):
    table = group.put("table", counting(8, 2))
    for rows, named in (([0, 5, 9], "9"), ([-9], "-9"), ([2**70], str(2**70)), ([1.5], "1.5"), (["a"], "'a'")):
        with pytest.raises(IndexError, match=named):
            table[rows]
    assert table[[-1]].tolist() == [[14, 15]]


def test_local_is_the_shard_itself_and_a_result_is_a_copy(group):
    table = group.zeros("table", (4, 2))
    group.run(lambda: table.local.fill_(gm.here().rank + 1))
    table[[0]].add_(100)
    assert table[:].tolist() == [[1, 1], [2, 2], [3, 3], [4, 4]]
    with pytest.raises(gm.StateError, match="Only the ranks"):
        table.local  # noqa: B018


def test_names_that_are_taken_unknown_or_odd_are_refused(group):
    table = group.put("table", counting(4))
    with pytest.raises(gm.NameTakenError, match="drop that one first"):
        group.zeros("table", (2, 2))
    with pytest.raises(gm.NotFoundError, match="Its tensors: 'table'"):
        group.tensor("tabel")
    with pytest.raises(gm.InvalidError, match="cannot name a tensor"):
        group.zeros("../table", (2, 2))
    assert table[:].tolist() == [0, 1, 2, 3]


def test_shards_that_disagree_fail_on_every_rank(group):
    def stitch():
        me = gm.here()
        with pytest.raises(gm.MismatchError) as caught:
            me.stitch("table", torch.ones(2, 4 if me.rank == 2 else 3))
        return str(caught.value)

    assert all("rank 2: (2, 4) float32" in message for message in group.run(stitch))
    assert group.tensors() == {}


def test_files_load_by_key_and_missing_ones_say_so(group, tmp_path):
    whole = random_bits((9, 4), torch.bfloat16)
    safetensors.torch.save_file({"other": counting(3), "weight": whole}, tmp_path / "model.safetensors")
    np.save(tmp_path / "table.npy", counting(9, 2).numpy())
    with pytest.raises(gm.NotFoundError, match="Its keys: 'other', 'weight'"):
        group.load("table", tmp_path / "model.safetensors", key="wieght")
    with pytest.raises(gm.NotFoundError, match=r"absent\.npy"):
        group.load("table", tmp_path / "absent.npy")
    assert bits(group.load("table", tmp_path / "model.safetensors", key="weight")[:]) == bits(whole)
    assert torch.equal(group.load("array", tmp_path / "table.npy")[:], counting(9, 2))


def test_each_node_reads_only_its_own_rows_of_a_file(group, tmp_path):
    np.save(tmp_path / "table.npy", np.arange(4 << 20))
    servers = [p for p in psutil.Process().children(recursive=True) if "NodeActor" in " ".join(p.cmdline())]
    before = [server.io_counters().read_chars for server in servers]
    group.load("table", tmp_path / "table.npy")
    read = [(server.io_counters().read_chars - start) >> 20 for server, start in zip(servers, before, strict=True)]
    assert read == [16, 16]


def test_a_client_that_reaches_only_the_service_gets_the_same_rows(cluster, group, tmp_path):
    client = script(
        tmp_path,
        """
        import psutil, torch, gpumuster as gm
        group = gm.connect().find("shared")
        whole = torch.arange(600_000).view(-1, 6)
        group.put("table", whole)
        table = group.run(lambda: gm.here().tensor("table"))[0]
        rows = torch.randint(100_000, (60_000,))
        assert torch.equal(table[rows], whole[rows])
        print(*{c.raddr.port for c in psutil.Process().net_connections() if c.raddr})
        """,
    )
    ports = output_of(sys.executable, client, env=pointing_at(cluster, GPUMUSTER_RELAY="1")).split()
    assert ports == [cluster.url.rpartition(":")[2]]


def test_a_pickled_handle_works_and_does_not_hold_the_token(cluster, group):
    pickled = pickle.dumps(group.put("table", counting(4)))
    assert cluster.token.encode() not in pickled
    assert pickle.loads(pickled)[[3]].tolist() == [3]


def test_handles_say_so_when_their_group_has_been_released(cluster):
    group = cluster.group(gpus=[0])
    table = group.put("table", counting(4))
    assert table[[1]].tolist() == [1]
    group.close()
    with pytest.raises(gm.NotFoundError, match="released"):
        table[[1]]
