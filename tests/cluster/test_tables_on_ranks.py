"""`put`, `zeros` and `load` from the ranks themselves, and replacing across devices."""

import numpy as np
import pytest
import torch

import gpumuster as gm
from support.values import bits, counting

WHOLE = counting(9, 2)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_all_ranks_get_the_same_table_and_may_run_it_twice(group, tmp_path, device):
    np.save(tmp_path / "a.npy", WHOLE.numpy())

    def cell():
        me, options = gm.here(), {"device": device, "replace": True}
        tables = [
            me.put("put", WHOLE + me.rank, **options),
            me.put("from-one", None if me.rank else WHOLE, **options),
            me.put("batches", iter(WHOLE.split(2)), **options),
            me.load("loaded", tmp_path / "a.npy", **options),
            me.zeros("zeros", (9, 2), torch.int64, **options),
            me.stitch("stitched", WHOLE.tensor_split(4)[me.rank], **options),
        ]
        assert {table.device for table in tables} == {device}
        assert list(me.tensors()) == [table.name for table in tables]
        return [table.local.clone() for table in tables]

    for _ in range(2):
        for shards, own in zip(group.run(cell), WHOLE.tensor_split(4), strict=True):
            assert list(map(bits, shards)) == [*[bits(own)] * 4, bits(own * 0), bits(own)]


def test_a_fault_on_any_rank_is_raised_on_all_and_changes_nothing(group, tmp_path):
    old = group.put("table", WHOLE)

    def attempts():
        me, found = gm.here(), []

        def broken():
            yield WHOLE
            raise OSError("the disk is gone")

        for attempt in (
            lambda: me.zeros("table", 3),
            lambda: me.load("table", tmp_path / "absent", replace=True),
            lambda: me.zeros("table", 3, "nonsense" if me.rank == 2 else "int8", replace=True),
            lambda: me.put("table", broken(), replace=True),
            lambda: me.put("table", WHOLE[: me.rank + 1], replace=True),
            lambda: me.load("table", f"part-{me.rank}.npy", replace=True),
            lambda: me.zeros("table", 3, replace=me.rank < 3),
            lambda: me.stitch("table", WHOLE) if me.rank else me.put("table", WHOLE),
        ):
            try:
                attempt()
            except gm.Error as error:
                found.append(f"{type(error).__name__}: {error}")
        return found

    first, *others = group.run(attempts)
    assert others == [first] * 3
    expected = [
        ("NameTakenError", "replace=True"),
        ("NotFoundError", "no file"),
        ("InvalidError", "(rank 2)"),
        ("Error", "OSError: the disk is gone"),
        ("MismatchError", "use stitch"),
        ("MismatchError", "part-1.npy"),
        ("MismatchError", "rank 3"),
        ("MismatchError", "stitching"),
    ]
    for message, (kind, said) in zip(first, expected, strict=True):
        assert message.startswith(kind) and said in message
    assert bits(old[:]) == bits(WHOLE)


def test_a_replacement_may_move_a_table_between_hosts_and_gpus_but_never_replaces_an_object(group):
    earlier = group.put("table", WHOLE)
    for step, device in enumerate(["cuda", "cuda", "cpu"], 1):
        table = group.put("table", WHOLE + step, device=device, replace=True)
        assert bits(table[:]) == bits(WHOLE + step)
        for row in (0, -1):
            with pytest.raises(gm.NotFoundError):
                earlier[row]
        earlier = table
    group.share("buffer", list)
    with pytest.raises(gm.NameTakenError, match="has an object"):
        group.zeros("buffer", 3, replace=True)
