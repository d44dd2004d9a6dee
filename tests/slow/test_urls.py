"""Loading from an S3-compatible server and from a web server, both on loopback."""

import os
import sys
import threading

import fsspec
import numpy as np
import pandas as pd
import pytest
import torch
import torch.distributed.checkpoint as dcp
from flask import Flask
from werkzeug.serving import make_server

import gpumuster as gm
from gpumuster_core.rows.io import loading
from support.s3 import s3_server
from support.tables import place_on_nodes
from support.values import bits, counting

WHOLE = counting(300_000, 4)


@pytest.fixture(scope="module")
def bucket(tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("s3")) as variables, pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        s3 = fsspec.filesystem("s3", skip_instance_cache=True)
        s3.mkdir("data")
        yield s3
        s3.clear_instance_cache()


@pytest.fixture(scope="module")
def place(bucket):
    with place_on_nodes(2) as place:
        yield place


@pytest.fixture(scope="module")
def files(bucket, place, tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    np.save(folder / "a b.npy", WHOLE.numpy())
    np.savez(folder / "a.npz", x=WHOLE.numpy())
    np.savez_compressed(folder / "small.npz", x=WHOLE.numpy())
    torch.save({"x": WHOLE}, folder / "a.pt")
    with pytest.warns(UserWarning, match="single process"):
        dcp.save({"x": WHOLE}, checkpoint_id=folder / "step")
    (table := place.put("saved", WHOLE)).save(folder / "saved")
    gm.drop(table)
    (folder / "parts").mkdir()
    for number, rows in enumerate(WHOLE.tensor_split(11)):
        pd.DataFrame(rows.numpy()).to_parquet(folder / "parts" / f"part-{number}.parquet")
    bucket.put(f"{folder}/", "data/", recursive=True)
    return folder


@pytest.mark.parametrize("path", ["a b.npy", "a.npz", "small.npz", "a.pt", "step", "saved/", "parts", "parts/part-*"])
def test_the_nodes_read_each_format_from_s3(place, files, path, monkeypatch):
    monkeypatch.setattr(loading, "send", lambda *_: pytest.fail("The client has read rows."))
    assert place.loaded(f"s3://data/{path}") == bits(WHOLE)


def test_the_first_node_leads_a_load_from_s3_as_it_does_for_rest(place, files):
    table = loading.load_on_nodes(place._link, loading.LoadSpec("led", ("s3://data/parts/*.parquet",)))
    assert np.array_equal(table.gather(np.arange(len(WHOLE))), WHOLE)


def test_nodes_without_credentials_are_sent_their_rows(bucket, files, monkeypatch):
    with monkeypatch.context() as patch:
        patch.delenv("AWS_ACCESS_KEY_ID")
        patch.delenv("AWS_SECRET_ACCESS_KEY")
        with place_on_nodes(2) as place:
            patch.undo()
            assert place.loaded("s3://data/parts") == bits(WHOLE)
            with pytest.raises(gm.FileError, match=r"Cannot read s3://data/a\.pt from .*credentials"):
                loading.load_on_nodes(place._link, loading.LoadSpec("led", ("s3://data/a.pt",)))


def test_an_object_that_is_replaced_is_an_error_meanwhile_and_new_afterwards(place, bucket, tmp_path, monkeypatch):
    def upload(rows):
        np.save(tmp_path / "a.npy", rows.numpy())
        bucket.put_file(tmp_path / "a.npy", "data/changing.npy")

    upload(counting(9))
    assert place.loaded("s3://data/changing.npy") == bits(counting(9))
    with monkeypatch.context() as patch:
        inspect = loading.formats.inspect
        patch.setattr(loading.formats, "inspect", lambda *given: (inspect(*given), upload(-counting(9)))[0])
        with pytest.raises(gm.FileError, match="changed while"):
            place.load("table", "s3://data/changing.npy")
    assert place.loaded("s3://data/changing.npy") == bits(-counting(9))


def test_what_s3_lacks_is_named(place, files):
    for url in ("s3://data/absent.npy", "s3://absent/a.npy", "s3://data/parts/*.npy"):
        with pytest.raises(gm.NotFoundError, match=f"no file {url.replace('*', '.')}"):
            place.load("table", url)


def test_without_s3fs_the_error_names_the_extra(place, monkeypatch):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    monkeypatch.delitem(sys.modules["fsspec.registry"]._registry, "s3")
    with pytest.raises(gm.FileError, match=r'"gpumuster\[s3\]"'):
        place.load("table", "s3://data/a.npz")


def test_a_file_loads_from_a_web_server(place, files):
    app = Flask("files", static_folder=files, static_url_path="")

    @app.after_request
    def without_etag(reply):
        del reply.headers["ETag"]
        return reply

    server = make_server("127.0.0.1", 0, app, threaded=True)
    threading.Thread(target=server.serve_forever).start()
    url = f"http://127.0.0.1:{server.port}"
    try:
        assert place.loaded(f"{url}/a.npz?download=1") == bits(WHOLE)
        with pytest.raises(gm.NotFoundError):
            place.load("table", f"{url}/absent.npz")
        inspect = loading.formats.inspect
        with pytest.MonkeyPatch.context() as patch, pytest.raises(gm.FileError, match="changed while"):
            patch.setattr(
                loading.formats, "inspect", lambda *given: (inspect(*given), os.utime(files / "a.pt", (0, 0)))[0]
            )
            place.load("table", f"{url}/a.pt")
    finally:
        server.shutdown()
        server.server_close()
    with pytest.raises(gm.FileError, match=r"Cannot read .*connect"):
        place.load("table", f"{url}/a.npz")
