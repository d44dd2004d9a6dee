import os
import socket
import stat
from contextlib import ExitStack

import pytest

from gpumuster_core.config import state_dir
from gpumuster_core.config.state_dir import StateDir, find_server


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Makes the files of a server, and holds its port on loopback."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.delenv("GPUMUSTER_STATE_DIR", raising=False)

    def make(token, *, started=0, listening=True, path=None):
        sock = sockets.enter_context(socket.socket())
        sock.bind(("127.0.0.1", 0))
        if listening:
            sock.listen()
        port = sock.getsockname()[1]
        folder = StateDir(path) if path else StateDir.for_port(port)
        folder.path.mkdir(parents=True)
        folder.write("token", token)
        folder.write("url", url := f"http://127.0.0.1:{port}")
        os.utime(folder.path / "url", (started, started))
        return url, token

    with ExitStack() as sockets:
        yield make


def test_only_the_owner_can_read_a_file_even_if_it_was_open_to_all(tmp_path):
    (tmp_path / "token").write_text("old")
    (tmp_path / "token").chmod(0o666)
    StateDir(tmp_path).write("token", "new")
    assert [(file.name, stat.S_IMODE(file.stat().st_mode)) for file in tmp_path.iterdir()] == [("token", 0o600)]
    assert StateDir(tmp_path).read("token") == "new"


def test_a_file_is_read_without_what_an_editor_adds(tmp_path):
    (tmp_path / "token").write_bytes(b"\xef\xbb\xbfsesame\r\n")
    (tmp_path / "blank").write_text("\n")
    assert [StateDir(tmp_path).read(name) for name in ("token", "blank", "missing")] == ["sesame", None, None]


def test_the_newest_server_that_listens_is_found(server):
    assert find_server() is None
    server("older", started=100)
    newer = server("newer", started=200)
    server("crashed", started=300, listening=False)
    assert find_server() == newer


def test_the_server_on_the_default_port_comes_first(server, monkeypatch):
    usual = server("usual", started=100)
    server("newer", started=200)
    monkeypatch.setattr(state_dir, "DEFAULT_PORT", int(usual[0].rpartition(":")[2]))
    assert find_server() == usual


def test_a_token_is_given_only_for_the_url_of_its_own_server(server):
    url, token = server("wanted", started=100)
    server("newer", started=200)
    assert find_server(url.replace("127.0.0.1", "localhost")) == (url, token)
    assert find_server(url.replace("127.0.0.1", "elsewhere.invalid")) is None


def test_a_chosen_folder_is_the_only_one_looked_at(server, monkeypatch, tmp_path):
    chosen = server("chosen", started=100, path=tmp_path / "chosen")
    server("newer", started=200)
    monkeypatch.setenv("GPUMUSTER_STATE_DIR", str(tmp_path / "chosen"))
    assert find_server() == chosen
