import socket

import pytest

import gpumuster as gm
from gpumuster_core import limits
from gpumuster_core.config import credentials


@pytest.mark.parametrize(
    ("given", "is_file"),
    [("run/conn", True), ("job.json", True), ("node-a", False), ("node-a:7411/", False), ("http://a/b.json", False)],
)
def test_a_path_is_told_from_a_url(given, is_file):
    assert credentials.is_connection_file(given) == is_file


def test_a_connection_file_is_private_and_goes_with_its_server(tmp_path):
    with credentials.connection_file(path := tmp_path / "new" / "file", "http://a", "secret"):
        assert (credentials.read_connection(path), path.stat().st_mode & 0o777) == (("http://a", "secret"), 0o600)
    with pytest.raises(gm.UnavailableError, match="only while its server runs"):
        gm.connect(path)


def test_only_an_empty_file_or_a_dead_servers_may_be_replaced(tmp_path):
    (path := tmp_path / "file").touch()
    credentials.require_vacant(path)
    with socket.create_server(("127.0.0.1", 0)) as live:
        path.write_text(f'{{"url": "http://127.0.0.1:{live.getsockname()[1]}", "token": "t"}}')
        with pytest.raises(gm.FileError, match="which is running"):
            credentials.require_vacant(path)
    credentials.require_vacant(path)
    path.write_text("my notes")
    with pytest.raises(gm.FileError, match="not a connection file"):
        credentials.require_vacant(path)


def test_a_token_file_from_windows_is_read_and_one_with_more_in_it_is_refused(tmp_path):
    (path := tmp_path / "token").write_bytes(b"\xef\xbb\xbfsecret\r\n")
    assert credentials.read_token(path) == "secret"
    path.write_text("secret\nmore\n")
    with pytest.raises(gm.FileError, match="nothing else"):
        credentials.read_token(path)


def test_a_silent_server_is_given_up_on(monkeypatch):
    monkeypatch.setattr(limits, "SILENCE_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(gm.UnavailableError, match="timed out"):
        gm.connect(f"127.0.0.1:{silent.getsockname()[1]}", "token")
