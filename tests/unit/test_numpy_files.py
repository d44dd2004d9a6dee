"""Files from NumPy load as NumPy reads them, or are refused with the cause."""

import zipfile
import zlib

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import gpumuster as gm
from gpumuster_core.rows.io import checksums
from support.values import DTYPES, bits, counting, random_bits

SAVERS = [np.savez, np.savez_compressed]


def native(array):
    return bits(torch.from_numpy(array.astype(array.dtype.newbyteorder("="))))


@pytest.mark.parametrize("save", SAVERS)
def test_every_array_of_an_npz_loads_in_any_dtype_order_and_byte_order(place, tmp_path, save):
    arrays = {}
    for dtype in DTYPES:
        if "float8" not in str(dtype) and dtype != torch.bfloat16:
            plain = random_bits((7, 3, 2), dtype).numpy()
            swapped = plain.byteswap().view(plain.dtype.newbyteorder())
            arrays |= {f"{dtype}": plain, f"{dtype}/F": np.asfortranarray(plain), f"{dtype} é": swapped}
    arrays |= {"none": np.zeros((0, 3)), "thin": np.zeros((4, 0)), "flat": np.arange(5)}
    save(tmp_path / "a.npz", **arrays, labels=np.array(["a", "b"]), settings={"lr": 0.1})
    with np.load(tmp_path / "a.npz") as read:
        for key in arrays:
            assert place.loaded(tmp_path / "a.npz", key) == native(read[key]), key


@pytest.mark.parametrize("save", [np.save, *SAVERS])
@pytest.mark.parametrize("shape", [(300_000, 9), (11, 300_000)], ids=str)
def test_a_large_array_in_column_order_loads(place, tmp_path, save, shape):
    whole = (counting(*shape) % 1009).int()
    with (tmp_path / "a").open("wb") as file:
        save(file, np.asfortranarray(whole.numpy()))
    assert place.loaded(tmp_path / "a") == bits(whole)


def test_the_key_may_be_left_out_only_for_a_single_array(place, tmp_path):
    np.savez(tmp_path / "one.npz", counting(4).numpy())
    np.savez(tmp_path / "two.npz", x=counting(4).numpy(), y=counting(3).numpy())
    assert place.loaded(tmp_path / "one.npz") == place.loaded(tmp_path / "two.npz", "x.npy") == bits(counting(4))
    for key, error in ((None, gm.InvalidError), ("z", gm.NotFoundError), (["x", "y"], gm.InvalidError)):
        with pytest.raises(error, match=r"two\.npz.*Its keys: 'x', 'y'"):
            place.load("table", tmp_path / "two.npz", key)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("save", SAVERS)
def test_one_wrong_bit_in_an_npz_is_found_as_numpy_finds_it(place, tmp_path, save, order):
    save(path := tmp_path / "a.npz", np.asarray(random_bits((3000, 5), torch.int32).numpy(), order=order))
    whole = path.read_bytes()
    for position in (10_000, 30_000, 59_000):  # One in each node's rows.
        path.write_bytes(whole[:position] + bytes([whole[position] ^ 1]) + whole[position + 1 :])
        with pytest.raises(gm.FileError, match=r"a\.npz is damaged"):
            place.load("table", path)


def test_a_compressed_array_that_cannot_fit_is_refused_before_it_is_unpacked(place, tmp_path):
    with zipfile.ZipFile(tmp_path / "bomb.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        with archive.open("zeros.npy", "w", force_zip64=True) as member:
            header = {"descr": "<f4", "fortran_order": False, "shape": (1 << 40, 4)}
            np.lib.format.write_array_header_1_0(member, header)
            member.write(bytes(1 << 20))
        archive.getinfo("zeros.npy").file_size = 1 << 45  # Unpacking would end in an error about a short file.
    with pytest.raises(gm.CapacityError, match=r"bomb\.npz does not fit.*TiB"):
        place.load("table", tmp_path / "bomb.npz")


@pytest.mark.parametrize(
    ("array", "said"),
    [
        (np.zeros(3, [("x", "f4"), ("label", "i8")]), "structured array, with the fields 'x', 'label'"),
        (np.array([[1], [2, 3]], object), "dtype object"),
        (np.array(["a", "b"]), "holds text"),
        (np.zeros(3, "datetime64[s]"), r"dtype datetime64\[s\] is not supported"),
        (np.float32(3), "holds a scalar"),
    ],
)
def test_arrays_that_are_not_rows_of_numbers_are_refused_with_the_cause(place, tmp_path, array, said):
    for save, path in ((np.save, tmp_path / "a.npy"), (np.savez, tmp_path / "a.npz")):
        save(path, array)
        with pytest.raises(gm.FileError, match=f"{path.name}.*{said}"):
            place.load("table", path)


@pytest.mark.parametrize("stored", [torch.float64, torch.bfloat16, torch.int64, torch.bool], ids=str)
def test_dtype_converts_as_torch_does(place, tmp_path, stored):
    whole = (torch.rand(50, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0)) * 100).to(stored)
    whole[0, 0] = 1 + 2**-11 + 2**-30  # Rounded once to float16, it would go up.
    torch.save(whole, tmp_path / "a.pt")
    for dtype in DTYPES:
        assert place.loaded(tmp_path / "a.pt", dtype=dtype) == bits(whole.to(dtype)), dtype
        assert place.sent(whole, dtype=dtype) == bits(whole.to(dtype)), dtype


def test_dtype_never_drops_imaginary_parts(place, tmp_path):
    np.save(tmp_path / "a.npy", values := np.ones(3, np.complex64))
    for make in (lambda: place.loaded(tmp_path / "a.npy", dtype="float32"), lambda: place.sent(values, dtype="int8")):
        with pytest.raises(gm.MismatchError, match="imaginary"):
            make()


@settings(derandomize=True, max_examples=50)
@given(st.binary(max_size=100), st.binary(max_size=3000))
def test_the_checksums_of_two_ranges_combine_to_that_of_both(first, second):
    assert checksums.combine(zlib.crc32(first), zlib.crc32(second), len(second)) == zlib.crc32(first + second)
