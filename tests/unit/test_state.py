"""The state file: its formats, its damage, and the releases of the actors that it leads to."""

import asyncio
import json
import shutil
import time
from types import SimpleNamespace

import pytest

from gpumuster_core import codec
from gpumuster_core.config.state_dir import StateDir
from gpumuster_core.errors import FileError, VersionError
from gpumuster_service.groups import handover, state
from gpumuster_service.resources import releases
from support.programs import ROOT


@pytest.fixture(params=["state-v1", "state-v2"])
def home(request, tmp_path):
    return StateDir(shutil.copytree(ROOT / "tests" / "samples" / request.param, tmp_path / "state"))


def test_each_format_opens_whole(home):
    saved, damage = state.load(home)
    running, waiting = saved.groups
    assert (damage, saved.namespace, saved.starts, len(saved.nodes)) == (None, "gpumuster-be8a9bbd", 1, 2)
    assert (running.name, running.ttl, [rank.gpus for rank in running.ranks.places]) == ("g", None, [(0,), (1,)])
    assert running.ranks.actors[1] == "GPU slot on node-sim1 aec3e423 actor 29d5ec"
    assert (running.resources.ranks, running.ranks.access.nodes[1].endpoint.port) == (2, 20822)
    assert (waiting.name, waiting.ttl, waiting.resources.ranks, waiting.ranks) == ("next", 60, 1, None)


@pytest.mark.parametrize("home", ["state-v1"], indirect=True)
def test_a_request_of_format_1_gets_its_whole_wait_again(home):
    assert state.load(home)[0].groups[1].wait_until == pytest.approx(time.time() + 600, abs=60)


def test_what_is_written_is_read_again(home):
    saved, _ = state.load(home)
    pieces = state.encode(saved, codec.encode(saved.nodes), map(codec.encode, saved.groups))
    (home.path / state.FILE).write_bytes(b"".join(pieces))
    assert state.load(home) == (saved, None)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_an_editor_has_saved_again_opens(home, encoding):
    file = home.path / state.FILE
    file.write_text(json.dumps(json.loads(file.read_text()), indent=2).replace("\n", "\r\n"), encoding)
    assert [group.name for group in state.load(home)[0].groups] == ["g", "next"]


@pytest.mark.parametrize(
    "damage",
    [
        lambda whole: b"",
        lambda whole: whole[:500],
        lambda whole: bytes(len(whole)),
        lambda whole: b"[]",
        lambda whole: b"{}",
        lambda whole: whole.replace(b'"version"', b'"version": "two", "was"'),
        lambda whole: whole.replace(b"gpumuster-be8a9bbd", b"another-job"),
        lambda whole: whole.replace(b'"host"', b'"name"'),
    ],
)
def test_a_damaged_file_is_set_aside_and_the_namespace_is_still_known(home, damage):
    file = home.path / state.FILE
    home.write(state.NAMESPACE_FILE, "gpumuster-be8a9bbd")
    content = damage(file.read_bytes())
    file.write_bytes(content)
    saved, warning = state.load(home)
    (aside,) = home.path.glob("state.json.*")
    assert (saved.namespace, saved.groups, file.exists()) == ("gpumuster-be8a9bbd", (), False)
    assert (aside.read_bytes(), aside.name in warning) == (content, True)


def test_a_namespace_that_is_not_one_of_ours_is_never_used(tmp_path):
    home = StateDir(tmp_path)
    home.write(state.NAMESPACE_FILE, "another-job")
    assert state.load(home)[0].namespace.startswith("gpumuster-")


def test_actors_of_another_release_are_known_by_their_names():
    ours = releases.node_actor_name("node-a", "0123456789abcdef")
    names = [
        ours,
        "node node-b 0123abcd",
        "node node-c 0123abcd (gpumuster 9.0)",
        "GPU slot on node-b 0123abcd actor 01",
    ]
    others = releases.other_releases(names)
    assert others == {"node-b": "0.1.0", "node-c": "9.0"}
    assert "on node-b, node-c run 0.1.0, 9.0" in str(releases.refusal(others, ["g"]))


def test_a_service_that_finds_groups_on_another_release_touches_nothing(home):
    async def actor_names():
        return ["node node-b 0123abcd"]

    can_only_look = SimpleNamespace(driver=SimpleNamespace(actor_names=actor_names))
    with pytest.raises(VersionError, match=r"node-b run 0\.1\.0.*their groups: 'g'\. To upgrade"):
        asyncio.run(handover.take_over(can_only_look, state.load(home)[0]))


def test_a_newer_format_is_refused_and_left_alone(tmp_path):
    (tmp_path / state.FILE).write_text('{"version": 99}')
    with pytest.raises(FileError, match=r"format 99.*Upgrade"):
        state.load(StateDir(tmp_path))
    assert [file.read_text() for file in tmp_path.iterdir()] == ['{"version": 99}']
