"""Parquet, Arrow and DataFrames give the rows that pyarrow and pandas give, or are refused naming the row."""

import json
import struct
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import gpumuster as gm
from gpumuster_core.rows import io
from gpumuster_core.rows.io import copying, formats, loading
from gpumuster_core.rows.io.files import File
from gpumuster_core.rows.io.formats.arrow_files import release_memory
from gpumuster_core.system import memory
from support.values import bits, counting
from support.waiting import eventually

ROWS = counting(50, 6).float()


def write_arrow(table, path, new, compression=None):
    with new(str(path), table.schema, options=pa.ipc.IpcWriteOptions(compression=compression)) as writer:
        writer.write_table(table, max_chunksize=7)


WRITERS = {
    "parquet": pq.write_table,
    "parquet in row groups": partial(pq.write_table, row_group_size=7, compression="zstd", data_page_version="2.0"),
    "parquet, plain": partial(pq.write_table, compression=None, use_dictionary=False, write_page_checksum=True),
    "arrow file": partial(write_arrow, new=pa.ipc.new_file),
    "arrow file, lz4": partial(write_arrow, new=pa.ipc.new_file, compression="lz4"),
    "arrow stream, zstd": partial(write_arrow, new=pa.ipc.new_stream, compression="zstd"),
}


def same(array):
    return bits(torch.from_numpy(np.array(array)))


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_every_kind_of_list_column_and_of_number_loads(place, tmp_path, write):
    lists, cube = ROWS.tolist(), ROWS.view(50, 3, 2)
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(cube.numpy())
    turned = pa.ExtensionArray.from_storage(pa.fixed_shape_tensor(pa.float32(), [3, 2], None, [1, 0]), tensors.storage)
    columns = {
        "list": (pa.array(lists, pa.list_(pa.float32())), ROWS),
        "large": (pa.array(lists, pa.large_list(pa.float64())), ROWS.double()),
        "fixed": (pa.array(lists, pa.list_(pa.float32(), 6)), ROWS),
        "half": (pa.array(list(ROWS.half().numpy())), ROWS.half()),
        "nested": (pa.array(cube.long().tolist()), cube.long()),
        "flags": (pa.array((ROWS % 5 == 0).tolist()), ROWS % 5 == 0),
        "tensors": (tensors, cube),
        "turned": (turned, torch.tensor(turned.to_numpy_ndarray())),
        "a.b": (pa.array(range(50), pa.uint16()), counting(50).to(torch.uint16)),
        "category": (pa.array([7, 9] * 25).dictionary_encode(), torch.tensor([7, 9] * 25)),
    }
    write(pa.table({"text": ["x"] * 50} | {name: pair[0] for name, pair in columns.items()}), tmp_path / "a")
    for name, (_, expected) in columns.items():
        assert place.loaded(tmp_path / "a", name) == bits(expected), name
    assert place.loaded(tmp_path / "a", "list", dtype=torch.bfloat16) == bits(ROWS.bfloat16())


@pytest.mark.parametrize("write", [pd.DataFrame.to_parquet, pd.DataFrame.to_feather])
def test_columns_of_numbers_stand_side_by_side_as_in_pandas(place, tmp_path, write):
    frame = pd.DataFrame({"id": np.arange(50, dtype="i2"), "x": ROWS[:, 1].numpy(), "n": pd.array(range(50), "Int8")})
    frame = frame.sample(frac=1, random_state=0)  # Its index is now stored as a column.
    write(frame, tmp_path / "a")
    assert place.loaded(tmp_path / "a") == place.sent(frame) == same(frame.to_numpy("float32"))
    assert place.loaded(tmp_path / "a", ["x", "id"]) == same(frame[["x", "id"]].to_numpy())
    assert place.loaded(tmp_path / "a", ["x"]) == place.sent(frame[["x"]]) == same(frame[["x"]].to_numpy())
    assert place.loaded(tmp_path / "a", "x") == place.sent(frame["x"]) == same(frame["x"].to_numpy())


def test_large_row_groups_are_read_in_steps(place, tmp_path):
    whole = counting(900_000, 8).int()
    lists = pa.FixedSizeListArray.from_arrays(whole.numpy().ravel(), 8)
    table = pa.table({"list": lists} | {f"c{n}": whole[:, n].numpy() for n in range(8)})
    pq.write_table(table, tmp_path / "a", row_group_size=700_000, use_dictionary=False, compression=None)
    assert place.loaded(tmp_path / "a", "list") == place.loaded(tmp_path / "a", table.column_names[1:]) == bits(whole)


def test_a_column_must_be_chosen_unless_there_is_only_one_way(place, tmp_path):
    frame = pd.DataFrame({"id": range(50), "text": "x", "embedding": list(ROWS.numpy())})
    frame[["text", "embedding"]].to_parquet(tmp_path / "clear")
    assert place.loaded(tmp_path / "clear") == place.sent(frame[["text", "embedding"]]) == bits(ROWS)
    frame.to_parquet(tmp_path / "a")
    listing = r"'id' \(int64\), 'text' \(.*\), 'embedding' \("
    for key, error, said in (
        (None, gm.InvalidError, f"say which with key=.*{listing}"),
        ("vector", gm.NotFoundError, f"no column 'vector'.*{listing}"),
        ("text", gm.InvalidError, "does not hold numbers"),
        (["id", "embedding"], gm.InvalidError, "only by itself"),
    ):
        with pytest.raises(error, match=f"{tmp_path}/a.*{said}"):
            place.load("table", tmp_path / "a", key)
    with pytest.raises(gm.InvalidError, match=f"select some first.*{listing}"):
        place.put("table", frame)


@pytest.mark.parametrize("row", [0, 23, 49])
@pytest.mark.parametrize(
    ("good", "bad", "said"),
    [(1, None, "null"), ([1, 2], None, "null"), ([1, 2], [1, None], "null"), ([[1], [2]], [[1], None], "null|ragged")],
)
def test_a_null_is_refused_naming_its_row(place, tmp_path, row, good, bad, said):
    cells = [bad if number == row else good for number in range(50)]
    table, naming = pa.table({"x": cells}), f"row {row} of the column 'x' has .*({said})"
    for write in WRITERS["parquet in row groups"], WRITERS["arrow file"]:
        write(table, tmp_path / "a")
        with pytest.raises(gm.FileError, match=f"{tmp_path}/a, {naming}"):
            place.load("table", tmp_path / "a")
    for values in (table, pd.DataFrame({"x": cells}, dtype=object)):
        with pytest.raises(gm.InvalidError, match=naming):
            place.put("table", values)


def test_ragged_lists_are_refused_even_if_their_lengths_add_up(place, tmp_path):
    cells = [[1, 2]] * 40 + [[1], [1, 2, 3]] + [[1, 2]] * 8
    pq.write_table(pa.table({"x": cells}), tmp_path / "a")
    for make in (partial(place.load, "t", tmp_path / "a"), partial(place.put, "t", pd.Series(cells, name="x"))):
        with pytest.raises(gm.InvalidError, match=r"row 40 of the column 'x' has .*ragged"):
            make()


def test_nan_is_a_value_in_a_frame_and_a_missing_number_is_not(place):
    assert place.sent(pd.DataFrame({"x": [1, np.nan]})) == same([[1], [np.nan]])
    with pytest.raises(gm.InvalidError, match="row 1 of the column 'n' has a null"):
        place.put("table", pd.DataFrame({"n": pd.array([1, None], "Int64")}))


def test_put_takes_arrows_tables_and_columns(place):
    column = pa.array(ROWS.tolist(), pa.list_(pa.float32()))
    table = pa.table({"x": pa.chunked_array([column[:3], column[3:]])})
    for values in (column, table, table["x"], table.to_reader(), table.to_pandas()):
        assert place.sent(values) == bits(ROWS)


def test_parts_are_matched_by_the_names_of_their_columns(place, tmp_path):
    frame = pd.DataFrame(ROWS.numpy(), columns=list("abcdef"))
    frame[:20].to_parquet(tmp_path / "part-2.parquet")
    frame[20:][list("fedcba")].to_parquet(tmp_path / "part-10.parquet")
    (tmp_path / "_SUCCESS").touch()
    (tmp_path / ".part-2.parquet.crc").touch()
    assert place.loaded(tmp_path) == place.loaded(tmp_path / "*") == bits(ROWS)
    frame.rename(columns={"a": "z"}).to_parquet(tmp_path / "part-11.parquet")
    with pytest.raises(gm.MismatchError, match=r"part-11\.parquet has the columns 'z', 'b'"):
        place.load("table", tmp_path)


def test_parts_without_rows_do_no_harm(place, tmp_path):
    frame = pd.DataFrame({"x": list(ROWS.numpy())})
    frame[:0].to_parquet(tmp_path / "0.parquet")
    frame.to_parquet(tmp_path / "1.parquet")
    pq.write_table(pa.Table.from_pandas(frame)[:0], tmp_path / "2.parquet")
    assert place.loaded(tmp_path) == place.loaded(tmp_path, "x") == bits(ROWS)


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_a_table_that_is_cut_short_is_refused(place, tmp_path, write):
    write(pa.table({"x": ROWS.tolist()}), path := tmp_path / "a")
    path.write_bytes(path.read_bytes()[:-50])
    with pytest.raises(gm.FileError, match="damaged or cut short"):
        place.load("table", path)


def test_without_pyarrow_the_error_names_the_extra_and_frames_still_work(place, tmp_path, monkeypatch):
    frame = pd.DataFrame(ROWS.numpy())
    frame.to_parquet(tmp_path / "a")
    monkeypatch.delattr(io, "arrow_columns", raising=False)
    monkeypatch.delitem(sys.modules, "gpumuster_core.rows.io.arrow_columns", raising=False)
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(gm.FileError, match=r'is Parquet, which needs pyarrow.*"gpumuster\[arrow\]"'):
        place.load("table", tmp_path / "a")
    assert place.sent(frame) == bits(ROWS)


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_many_columns_keep_their_order_in_one_step_and_in_several(place, tmp_path, write, monkeypatch):
    whole = counting(50, 37).int()
    columns = {f"c{number}": whole[:, number].numpy() for number in range(37)}
    write(pa.table(columns), tmp_path / "a")
    assert place.loaded(tmp_path / "a") == place.sent(pa.table(columns)) == bits(whole)
    assert place.loaded(tmp_path / "a", list(columns)[::-1], dtype="float64") == bits(whole.flip(1).double())
    monkeypatch.setattr(copying, "_STEP_BYTES", 3 * whole[0].nbytes)
    source = formats.inspect([File.at(str(tmp_path / "a"))], None, None)
    sent = loading.from_source(place._link, loading.LoadSpec("sent", ()), source, lambda _: None, ask_holders=False)
    assert sent.gather(np.arange(50)).tolist() == whole.tolist()
    write(pa.table(columns | {"c33": [1] * 41 + [None] * 9}), tmp_path / "a")
    with pytest.raises(gm.FileError, match="row 41 of the column 'c33' has a null"):
        place.load("table", tmp_path / "a")


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_ragged_lists_are_refused_if_the_first_is_empty(place, tmp_path, write):
    write(table := pa.table({"x": [[]] * 20 + [[1, 2]]}), tmp_path / "a")
    for make in (partial(place.load, "t", tmp_path / "a"), partial(place.put, "t", table)):
        with pytest.raises(gm.InvalidError, match=r"row 20 of the column 'x' has .*ragged"):
            make()
    write(table[:20], tmp_path / "a")
    assert place.loaded(tmp_path / "a") == bits(counting(20, 0))


@pytest.mark.parametrize("new", [pa.ipc.new_file, pa.ipc.new_stream])
def test_a_wrong_number_of_rows_is_found_before_room_is_made_for_them(place, tmp_path, new):
    with new(str(path := tmp_path / "a"), (table := pa.table({"x": [1] * 777})).schema) as writer:
        writer.write_table(table)
    path.write_bytes(path.read_bytes().replace(struct.pack("<q", 777), struct.pack("<q", 1 << 50), 1))
    with pytest.raises(gm.FileError, match=r"damaged.*rows, but its first column"):
        place.load("table", path)


@pytest.mark.parametrize("new", [pa.ipc.new_file, pa.ipc.new_stream])
def test_a_record_batch_that_cannot_fit_is_refused_before_it_is_unpacked(place, tmp_path, monkeypatch, new):
    before = {
        "none": pa.nulls(2),
        "record": [{"a": 1, "b": [2]}] * 2,
        "map": pa.array([{"a": 1}] * 2, pa.map_(pa.string(), pa.int8())),
        "category": pa.array(["a", "b"]).dictionary_encode(),
        "tensors": pa.FixedShapeTensorArray.from_numpy_ndarray(counting(2, 3).numpy()),
    }
    write_arrow(pa.table(before | {"x": list(np.zeros((2, 1 << 18), "f4"))}), tmp_path / "a", new, "zstd")
    monkeypatch.setattr(memory, "room", lambda: 1 << 20)
    assert place.loaded(tmp_path / "a", "tensors") == bits(counting(2, 3))
    monkeypatch.setattr(formats.arrow_files, "_validated", lambda _: pytest.fail("It has been unpacked."))
    with pytest.raises(gm.CapacityError, match=rf"{tmp_path}/a has a record batch that needs 2(\.0)? MiB"):
        place.load("table", tmp_path / "a", "x")


def test_the_nodes_give_back_what_unpacking_took(place, tmp_path):
    def private_memory():
        return np.array([(about := psutil.Process(pid).memory_info()).rss - about.shared for pid in place.pids])

    lists = pa.ListArray.from_arrays(np.array([0, 1, *range(1024, 1 << 25, 1024)]), np.zeros(1 << 25, "f4"))
    pq.write_table(pa.table({"x": lists}), tmp_path / "parquet")
    with pa.ipc.new_file(str(tmp_path / "arrow"), pa.schema({"x": lists.type})) as writer:
        writer.write_table(pa.table({"x": lists}))
    pq.write_table(pa.table({"x": [1, 2, 3]}), tmp_path / "small")
    place.loaded(tmp_path / "small")
    before = private_memory()
    for name in ("parquet", "arrow"):  # Each is 128 MiB.
        with pytest.raises(gm.FileError, match="ragged"):
            place.load("table", tmp_path / name)
        eventually(lambda: (private_memory() - before).max() < 64 << 20)


def test_memory_is_given_back_when_two_reads_end_at_once():
    def read(both_have_read, seconds):
        unpacked = pa.allocate_buffer(64 << 20)
        np.frombuffer(unpacked, "u1")[::4096] = 1
        both_have_read.wait()
        time.sleep(seconds)
        del unpacked
        release_memory()

    for delay in np.linspace(0, 0.002, 40):
        release_memory()
        before = psutil.Process().memory_info().rss
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(read, [threading.Barrier(2)] * 2, [0, delay]))
        assert psutil.Process().memory_info().rss - before < 48 << 20


def test_a_folder_of_parquet_has_the_rows_that_pandas_reads_or_is_refused(place, tmp_path):
    (tmp_path / "_temporary").mkdir()
    for number, name in enumerate(["a.parquet", "b.pq", "c.parquet.gzip", "_d.parquet", "_temporary/e.parquet"]):
        pd.DataFrame({"x": [number]}).to_parquet(tmp_path / name)
    assert place.loaded(tmp_path) == same(pd.read_parquet(tmp_path).to_numpy()) == same([[0], [1], [2]])
    assert place.loaded(tmp_path / "**" / "[ae].parquet") == same([[0]])
    for name, make in (("x.npy", Path.touch), ("more", Path.mkdir)):
        make(tmp_path / name)
        with pytest.raises(gm.FileError, match=f"holds {name} beside Parquet"):
            place.load("table", tmp_path)


def test_a_hugging_face_dataset_has_the_shards_that_its_state_lists(place, tmp_path):
    names = ["data-00000-of-00002.arrow", "data-00001-of-00002.arrow", "data-00002-of-00003.arrow"]
    for name, rows in zip(names, ROWS.split(20), strict=True):
        write_arrow(pa.table({"x": list(rows.numpy())}), tmp_path / name, pa.ipc.new_stream)
    (tmp_path / "state.json").write_text(json.dumps({"_data_files": [{"filename": name} for name in names[:2]]}))
    assert place.loaded(tmp_path) == bits(ROWS[:40])
    (tmp_path / names[1]).unlink()
    with pytest.raises(gm.FileError, match=f"{names[1]} is missing"):
        place.load("table", tmp_path)
