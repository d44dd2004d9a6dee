"""The files of users, drains and the history: their formats, their bounds, and a disk or a file that fails."""

import asyncio
import hashlib
import json
import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace

import pytest

from gpumuster_core import limits
from gpumuster_core.errors import FileError, InvalidError, NameTakenError, NotFoundError
from gpumuster_core.team import HistoryEntry, User
from gpumuster_service.team import history_table
from gpumuster_service.team.drains import Drains
from gpumuster_service.team.history import History
from gpumuster_service.team.history_table import Query
from gpumuster_service.team.users import Users
from support.programs import ROOT

SAMPLE_TOKEN = b"gmu-" + b"0123456789abcdef" * 3
ENTRY = HistoryEntry("group", "g-1", "night", "night", "g-1", "ada", 2, 100, 200, 2000, 1, "failed", "Why.", "é'\"\0\n")


@pytest.fixture
def home(tmp_path):
    return shutil.copytree(ROOT / "tests" / "samples" / "team-v1", tmp_path / "state")


def run_of(group, number):
    return replace(ENTRY, kind="run", id=f"r-{number}", group_id=group, ended=number)


def test_format_1_opens_whole(home):
    assert Users(home).all == {"ada": User("ada", 4, 1)}
    assert (Users(home).name_for(SAMPLE_TOKEN), Users(home).name_for(SAMPLE_TOKEN[:-1])) == ("ada", None)
    assert Drains(home).reasons == {"node-b": "a new fan"}
    assert (history_table.check(home), history_table.select(home, Query(9))) == (None, [ENTRY])


def test_only_the_hash_of_a_token_is_stored_and_a_replaced_one_ends(tmp_path):
    async def change():
        users = Users(tmp_path)
        tokens = users.add("ada", None, 0), users.replace_token("ada"), users.add("bob", 1, 0)
        users.update("ada", max_gpus=0.5)
        users.remove("bob")
        await users.settle()
        return tokens

    tokens, file = asyncio.run(change()), tmp_path / "users.json"
    assert [Users(tmp_path).name_for(token.encode()) for token in tokens] == [None, "ada", None]
    assert Users(tmp_path).all == {"ada": User("ada", 0.5, 0)}
    assert not any(token[4:] in file.read_text() for token in tokens)
    assert file.stat().st_mode & 0o777 == 0o600


def test_names_that_are_taken_unknown_or_no_names_are_refused(home):
    users = Users(home)
    for name, kind in [("ada", NameTakenError), ("Admin", NameTakenError), ("../x", InvalidError), ("", InvalidError)]:
        with pytest.raises(kind):
            users.add(name, None, 0)
    for name, kind in [("eve", NotFoundError), ("admin", InvalidError)]:
        with pytest.raises(kind):
            users.remove(name)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_an_editor_has_saved_again_opens(home, encoding):
    file = home / "users.json"
    file.write_text(json.dumps(json.loads(file.read_text()), indent=2).replace("\n", "\r\n"), encoding)
    assert list(Users(home).all) == ["ada"]


@pytest.mark.parametrize("content", [b"", b"[]", b'{"version": 1, "users": [{}]}', b'{"version": 1', b'{"version": 2}'])
def test_a_file_of_users_that_cannot_be_read_is_refused_and_left_alone(home, content):
    (home / "users.json").write_bytes(content)
    with pytest.raises(FileError, match=r"users\.json.*(Restore|Upgrade) it"):
        Users(home)
    assert (home / "users.json").read_bytes() == content


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"name": "ada"}, "two users are named 'ada'"),
        ({"token_sha256": hashlib.sha256(SAMPLE_TOKEN).hexdigest()}, "'ada' and 'bob' have the same token"),
        ({"name": "Admin"}, "'Admin' is the administrator's name"),
        ({"name": "a/b"}, "'a/b' cannot name a user"),
        ({"token_sha256": SAMPLE_TOKEN.decode()}, r"users\.1\.token_sha256: "),
        ({"max_gpus": float("nan")}, r"users\.1\.max_gpus: "),
        ({"max_gpus": -1}, r"users\.1\.max_gpus: .* greater than or equal to 0"),
        ({"max_priority": "high"}, r"users\.1\.max_priority: .* integer"),
    ],
)
def test_a_user_that_could_not_have_been_added_is_refused_with_the_cause(home, change, cause):
    file = home / "users.json"
    saved = json.loads(file.read_text())
    saved["users"].append({"name": "bob", "token_sha256": "0" * 64, "max_gpus": None, "max_priority": 0} | change)
    file.write_text(json.dumps(saved))
    with pytest.raises(FileError, match=cause) as refusal:
        Users(home)
    assert SAMPLE_TOKEN.decode() not in str(refusal.value)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"drains": []}', "version: Field required"),
        ('{"version": 1}', "drains: Field required"),
        ('{"version": 1, "drains": [{"reason": null}]}', r"drains\.0\.host: Field required"),
    ],
)
def test_what_a_file_of_drains_lacks_is_named(home, content, cause):
    (home / "drains.json").write_text(content)
    with pytest.raises(FileError, match=cause):
        Drains(home)


@pytest.mark.parametrize("damage", [lambda whole: b"not a database" * 99, lambda whole: whole[:5000]])
def test_a_damaged_history_is_set_aside(home, damage):
    file = home / history_table.FILE
    content = damage(file.read_bytes())
    file.write_bytes(content)
    warning = history_table.check(home)
    (aside,) = home.glob("history.sqlite3.*")
    assert (aside.read_bytes(), aside.name in warning) == (content, True)
    history_table.insert(home, [ENTRY])
    assert (history_table.select(home, Query(9)), file.stat().st_mode & 0o777) == ([ENTRY], 0o600)


def test_a_newer_history_is_refused_and_left_alone(home):
    with closing(sqlite3.connect(home / history_table.FILE)) as database:
        database.execute("PRAGMA user_version = 2")
    with pytest.raises(FileError, match=r"format 2.*Upgrade"):
        history_table.check(home)
    assert len(list(home.glob("history*"))) == 1


def test_two_writers_that_both_find_no_table_both_write(tmp_path, monkeypatch):
    connect, first = sqlite3.connect, [run_of("g-1", 1)]

    def let_the_other_go_first(statement):
        if statement.strip().startswith("BEGIN") and first:
            history_table.insert(tmp_path, [first.pop()])

    def connect_and_watch(*arguments):
        database = connect(*arguments)
        database.set_trace_callback(let_the_other_go_first)
        return database

    monkeypatch.setattr(sqlite3, "connect", connect_and_watch)
    history_table.insert(tmp_path, [ENTRY])
    assert history_table.select(tmp_path, Query(9)) == [ENTRY, run_of("g-1", 1)]


def test_reading_writes_nothing_to_the_empty_file_that_a_full_disk_leaves(tmp_path):
    file = tmp_path / history_table.FILE
    file.touch()
    assert (history_table.check(tmp_path), history_table.select(tmp_path, Query(9))) == (None, [])
    assert file.read_bytes() == b""


def test_a_history_that_was_restored_from_a_dump_opens_and_gets_its_version_back(home, tmp_path):
    with (
        closing(sqlite3.connect(home / history_table.FILE)) as original,
        closing(sqlite3.connect(tmp_path / history_table.FILE)) as restored,
    ):
        original.execute("UPDATE history SET logs = 'done'")  # A dump would cut the sample's text at its NUL.
        restored.executescript("".join(original.iterdump()))
        entry = replace(ENTRY, logs="done")
        assert (history_table.check(tmp_path), history_table.select(tmp_path, Query(9))) == (None, [entry])
        history_table.insert(tmp_path, [run_of("g-1", 1)])
        assert history_table.select(tmp_path, Query(9)) == [entry, run_of("g-1", 1)]
        assert restored.execute("PRAGMA user_version").fetchone() == (1,)


def test_the_history_is_bounded_and_runs_push_out_no_groups(home, monkeypatch):
    monkeypatch.setattr(limits, "HISTORY_ENTRIES", 5)
    monkeypatch.setattr(limits, "HISTORY_RUNS_OF_A_GROUP", 3)
    history_table.insert(home, [run_of("a", 3000 + n) for n in range(3)] + [run_of("b", 4000 + n) for n in range(99)])
    assert [entry.ended for entry in history_table.select(home, Query(99))] == [4098, 4097, 4096, 3002, 3001, 2000]


@pytest.mark.parametrize(
    ("query", "found"),
    [
        (Query(2), [4, 3]),
        (Query(9, kind="group"), [3, 1]),
        (Query(9, owner="bob"), [4]),
        (Query(9, group="g-1"), [2, 1]),
        (Query(9, group="day", before=4), [3]),
        (Query(9, owner="' OR 1=1 --"), []),
    ],
)
@pytest.mark.parametrize("disk_fails", [False, True])
def test_entries_are_found_alike_on_the_disk_and_while_they_cannot_be_written(tmp_path, query, found, disk_fails):
    other = replace(ENTRY, id="g-2", group="day", group_id="g-2", ended=3)
    entries = [replace(ENTRY, ended=1), run_of("g-1", 2), other, replace(other, kind="run", owner="bob", ended=4)]
    folder = tmp_path / "state"

    async def use():
        history = History(folder)
        if not disk_fails:
            folder.mkdir()
        for entry in entries:
            history.add(entry)
        assert [entry.ended for entry in await history.find(query)] == found
        folder.mkdir(exist_ok=True)
        async with asyncio.timeout(30):
            while len(history_table.select(folder, Query(9))) < 4:
                await asyncio.sleep(0.05)

    asyncio.run(use())
