import importlib
import os
import pickle
import shutil
import sys
from pathlib import Path
from unittest import mock

import pytest

from gpumuster_core import limits
from gpumuster_core.errors import FileError, InvalidError, LimitError, NotFoundError, VersionError
from gpumuster_core.serialization import scopes, shipping
from gpumuster_core.serialization.shipping import Unpacker, folder_files, pack, script_files
from gpumuster_core.wire.frames import Frame

PROJECT = {
    "own_helper.py": "import json, numpy\nfrom own_models import net\ndef answer():\n    return net.width() + 1\n",
    "own_models/__init__.py": "",
    "own_models/net.py": "def width():\n    from .sizes import WIDTH\n    return WIDTH\nclass Net:\n    depth = 3\n",
    "own_models/sizes.py": "WIDTH = 41\n",
    "own_models/unused.py": "",
    "own_spaces/deep/leaf.py": "def name():\n    return 'leaf'\n",
    "own_unrelated.py": "",
}
MODELS = {"own_models/__init__.py", "own_models/net.py", "own_models/sizes.py"}


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content)
    return folder


def forget_modules():
    for name in [name for name in sys.modules if name.startswith("own_")]:
        del sys.modules[name]


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The folder of the user's script."""
    folder = write(tmp_path / "my-packages" / "project", PROJECT)
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    yield folder
    forget_modules()


@pytest.fixture
def unpacker(tmp_path, project):
    return Unpacker(tmp_path / "scratch")


def script(source):
    """The `work` of a script that has been run as __main__."""
    names = {"__name__": "__main__"}
    exec(source, names)
    return names["work"]


def packed(value, trees=None):
    return Frame.from_bytes(pack(value, "The function", trees).to_bytes())


def shipped(frame):
    return {name for files in pickle.loads(frame.body)[0].values() for name in files}


def become_a_node(project, *, with_the_files):
    forget_modules()
    sys.path.remove(str(project))
    if not with_the_files:
        shutil.rmtree(project)


@pytest.mark.parametrize(
    ("source", "result", "files"),
    [
        ("import own_helper\ndef work(): return own_helper.answer()", 42, {"own_helper.py", *MODELS}),
        ("from own_helper import answer as work", 42, {"own_helper.py", *MODELS}),
        ("def work():\n import own_helper\n return own_helper.answer()", 42, {"own_helper.py", *MODELS}),
        ("from own_models.net import Net\nnet = Net()\ndef work(): return net.depth", 3, MODELS),
        ("import own_models.net\ndef work(): return own_models.net.width()", 41, MODELS),
        ("def work():\n from own_spaces.deep import leaf\n return leaf.name()", "leaf", {"own_spaces/deep/leaf.py"}),
        (
            "import json, numpy, gpumuster_core.text as text\ndef work(): return json.dumps(text.size(2))",
            '"2 bytes"',
            set(),
        ),
    ],
    ids=["module", "function", "import inside", "instance", "submodule", "namespace package", "installed"],
)
def test_a_function_runs_on_a_node_that_lacks_its_modules_and_no_others_are_sent(
    project, unpacker, source, result, files
):
    frame = packed(script(source))
    assert shipped(frame) == files
    become_a_node(project, with_the_files=False)
    assert unpacker.unpack(frame)() == result


def test_a_module_is_sent_although_its_folder_has_left_the_search_path(project, unpacker):
    work = script("from own_spaces.deep.leaf import name as work")
    sys.path.remove(str(project))
    frame = packed(work)
    assert shipped(frame) == {"own_spaces/deep/leaf.py"}
    forget_modules()
    shutil.rmtree(project)
    assert unpacker.unpack(frame)() == "leaf"


def test_a_node_that_has_the_files_uses_them_in_place(project, unpacker):
    frame = packed(script("from own_helper import answer as work"))
    become_a_node(project, with_the_files=True)
    assert unpacker.unpack(frame).__code__.co_filename == str(project / "own_helper.py")
    assert unpacker.folder(str(project)) == project


def test_a_node_with_an_older_copy_runs_the_code_of_the_client_and_keeps_its_own(project, unpacker):
    frame = packed(script("from own_helper import answer as work"))
    become_a_node(project, with_the_files=True)
    write(project, {"own_models/sizes.py": "WIDTH = 7\n"})
    assert unpacker.unpack(frame)() == 42
    assert (project / "own_models/sizes.py").read_text() == "WIDTH = 7\n"


@pytest.mark.parametrize("in_place", [True, False])
def test_a_module_keeps_its_state_between_calls_until_it_is_edited(project, unpacker, in_place):
    def call(version):
        source = f"calls = []\nVERSION = {version}\n"
        if in_place:
            # An edit within a second that keeps the size passes Python's own check of its cached bytecode.
            os.utime(write(project, {"own_state.py": source}) / "own_state.py", (1e9, 1e9 + version / 10))
        unpacker.unpack(packed(None, {str(project): {"own_state.py": source.encode()}}))
        module = importlib.import_module("own_state")
        module.calls.append(module.VERSION)
        return list(module.calls)

    assert [call(1), call(1), call(2)] == [[1], [1, 1], [2]]


def test_an_edit_costs_modules_their_state_only_if_the_rank_has_imported_that_file(project, unpacker):
    def send(**sources):
        unpacker.unpack(packed(int, {"/only/on/the/client": {f"{n}.py": s.encode() for n, s in sources.items()}}))

    send(own_store="VERSION = 1", own_plots="")
    store = importlib.import_module("own_store")
    scopes.current().namespace().define("own_store", store)
    send(own_store="VERSION = 1", own_plots="# edited")
    assert importlib.import_module("own_store") is store
    send(own_store="VERSION = 2")
    assert scopes.current().namespace().values.pop("own_store").VERSION == 2


def test_a_working_dir_is_rebuilt_on_the_node_and_its_scripts_can_be_run(unpacker, tmp_path):
    root, files = str(tmp_path / "only-on-the-client"), {"run.sh": b"#!/bin/sh\n", "data/a.csv": b"1,2"}
    unpacker.unpack(packed(None, {root: files}))
    folder = unpacker.folder(root)
    assert folder.is_relative_to(tmp_path / "scratch")
    assert folder_files(folder) == files
    assert [(folder / name).stat().st_mode & 0o777 for name in files] == [0o700, 0o600]


def test_a_file_name_that_leads_out_of_its_folder_is_refused_and_later_calls_work(unpacker, tmp_path):
    root = str(tmp_path / "only-on-the-client")
    for name in ("../../outside.txt", str(tmp_path / "outside.txt")):
        with pytest.raises(InvalidError, match="leads out of its folder"):
            unpacker.unpack(packed(None, {root: {name: b"x"}}))
    assert not (tmp_path / "outside.txt").exists()
    assert unpacker.unpack(packed("fine", {root: {"inside.txt": b"y"}})) == "fine"


def test_another_python_is_refused_with_both_versions():
    shipping.require_same_python("{}.{}".format(*sys.version_info))
    with pytest.raises(VersionError, match=rf"client runs Python 3\.7 and the cluster runs Python {shipping.PYTHON}"):
        shipping.require_same_python("3.7")


@pytest.mark.parametrize(
    ("arguments", "files"),
    [
        (["python", "train.py", "--out", "missing.py"], {"train.py", "own_helper.py", *MODELS}),
        (["python", "./tools/../tools/plot.py"], {"tools/plot.py", "tools/style.py"}),
        (["python", "-m", "own_models"], {"own_models/__main__.py", *MODELS}),
        (["python", "-m", "own_models.net"], MODELS),
        (["python", "broken.py"], {"broken.py"}),
        (["python", "../outside.py"], set()),
        (["python", "-m", "pytest", "-m", "", "-m", "not .slow", "-c", "x" * 5000 + ".py", "\0.py"], set()),
    ],
)
def test_a_command_takes_its_scripts_and_what_they_import(project, arguments, files):
    more = {
        "train.py": "import torch\nimport own_helper\n",
        "tools/plot.py": "from style import *\n",
        "tools/style.py": "COLOUR = 'red'\n",
        "own_models/__main__.py": "from . import net\n",
        "broken.py": "def (",
        "../outside.py": "print('outside')",
    }
    assert script_files(arguments, write(project, more)) == {name: (PROJECT | more)[name].encode() for name in files}


def test_a_folder_is_sent_without_hidden_folders_caches_and_virtual_environments(tmp_path):
    kept = {"train.py": "1", "conf/deep/base.yaml": "2", ".flake8": "3"}
    write(tmp_path, kept | dict.fromkeys([".git/HEAD", "conf/__pycache__/x.pyc", "env/pyvenv.cfg", "env/lib/y.py"], ""))
    (tmp_path / "dangling").symlink_to("nowhere")
    os.mkfifo(tmp_path / "fifo")
    assert folder_files(tmp_path) == {name: content.encode() for name, content in kept.items()}


def test_a_folder_that_is_missing_or_too_large_is_refused(tmp_path, monkeypatch):
    with pytest.raises(NotFoundError, match="missing is not a folder"):
        folder_files(tmp_path / "missing")
    monkeypatch.setattr(limits, "CODE_BYTES", 10)
    with pytest.raises(LimitError, match="more than 10 bytes"):
        folder_files(write(tmp_path, {"a": "123456", "b/c": "78901"}))


def test_a_file_that_cannot_be_read_is_named(tmp_path, monkeypatch):
    def deny(path):  # A file's mode would not stop root.
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr(Path, "read_bytes", deny)
    with pytest.raises(FileError, match=r"notes\.txt: Permission denied"):
        folder_files(write(tmp_path, {"notes.txt": "1"}))


def test_a_module_that_an_installed_one_hides_is_not_sent(project, tmp_path, monkeypatch):
    source = "def work():\n import own_unrelated"
    assert shipped(packed(script(source))) == {"own_unrelated.py"}
    monkeypatch.syspath_prepend(write(tmp_path / "site-packages", {"own_unrelated.py": ""}))
    assert shipped(packed(script(source))) == set()


def test_files_that_were_used_in_place_and_have_gone_since_are_written_again(project, unpacker):
    frame = packed(script("def work():\n import own_helper\n return own_helper.answer()"))
    unpacker.unpack(frame)
    become_a_node(project, with_the_files=False)
    assert unpacker.unpack(frame)() == 42


@pytest.mark.parametrize(
    ("here", "is_later", "is_in_place"),
    [
        ({"a.py": "edited", "b.py": "b"}, True, True),
        ({"a.py": "a"}, True, True),
        ({"a.py": "an older copy", "b.py": "b"}, False, False),
        ({"a.py": "a"}, False, False),
        ({"another.py": ""}, True, False),
    ],
)
def test_a_job_starts_in_a_folder_that_was_edited_while_it_waited_but_not_in_another(
    tmp_path, here, is_later, is_in_place
):
    folder = tmp_path / "project"
    folder.mkdir()
    for name, content in here.items():
        (folder / name).write_text(content)
    unpacker, sent = shipping.Unpacker(tmp_path / "scratch"), folder.stat().st_ctime + (-60 if is_later else 60)
    with mock.patch.object(sys, "path", list(sys.path)):
        unpacker.unpack(shipping.pack(None, "", {str(folder): {"a.py": b"a", "b.py": b"b"}}), sent)
    assert (unpacker.folder(str(folder)) == folder) == is_in_place
