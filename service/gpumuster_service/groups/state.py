"""The state file, from which a service that is started again takes over the groups. docs/formats.md describes it."""

import json
import re
import secrets
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from gpumuster_core import codec
from gpumuster_core.config.state_dir import StateDir
from gpumuster_core.errors import FileError
from gpumuster_core.link.membership import Access
from gpumuster_core.models import Node, Rank
from gpumuster_service.groups.lifecycle.events import Timeline
from gpumuster_service.scheduler.booking import PLAIN_TERMS, Terms
from gpumuster_service.scheduler.request import ResourceRequest

FILE = "state.json"
NAMESPACE_FILE = "namespace"
VERSION = 2

_NAMESPACE = re.compile(r"gpumuster-[0-9a-f]{8}")


@dataclass(frozen=True)
class SavedRanks:
    """The Ray names of what a group holds. `slots` and `actors` go by rank."""

    places: tuple[Rank, ...]
    access: Access
    slots: tuple[tuple[str, ...], ...]
    actors: tuple[str, ...]
    cpus: tuple[str, ...]


@dataclass(frozen=True)
class SavedGroup:
    """One that has no `ranks` yet is asked for again, and may wait until `wait_until`, in seconds since 1970.

    `gpus` says how many it holds, for the history. Format 1 has no terms and no timeline.
    """

    id: str
    name: str
    key: str | None
    resources: ResourceRequest
    ttl: float | None
    ranks: SavedRanks | None = None
    wait_until: float = 0
    terms: Terms = PLAIN_TERMS
    timeline: Timeline | None = None
    gpus: float = 0


@dataclass(frozen=True)
class State:
    """`ray_session` tells whether the Ray cluster is still the one on which the groups were made."""

    version: int = VERSION
    namespace: str = field(default_factory=lambda: f"gpumuster-{secrets.token_hex(4)}")
    ray_session: str | None = None
    starts: int = 0
    nodes: tuple[Node, ...] = ()
    groups: tuple[SavedGroup, ...] = ()


def load(home: StateDir) -> tuple[State, str | None]:
    """The state, and a warning if the file was damaged and has been set aside. A newer format is an error."""
    path = home.path / FILE
    try:
        return _parse(json.loads(path.read_bytes()), str(path)), None
    except FileNotFoundError:
        return _afresh(home), None
    except FileError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError, OSError) as error:
        aside = path.with_name(f"{FILE}.damaged-{time.strftime('%Y%m%d-%H%M%S')}")
        with suppress(OSError):
            path.rename(aside)
        reason = str(error).partition("\n")[0]
        return _afresh(home), f"{path} is damaged ({reason}), and is now {aside.name}. Its groups have been released."


def encode(state: State, nodes: bytes, groups: Iterable[bytes]) -> list[bytes]:
    """The file in pieces. Nodes and groups are given as JSON, since each change leaves most of them as they were."""
    head = {"version": VERSION, "namespace": state.namespace, "ray_session": state.ray_session, "starts": state.starts}
    return [codec.encode(head)[:-1], b',"nodes":', nodes, b',"groups":[', b",".join(groups), b"]}\n"]


def _parse(saved: Any, path: str) -> State:
    if saved["version"] > VERSION:
        raise FileError(f"{path} has format {saved['version']}, and this gpumuster reads up to {VERSION}. Upgrade it.")
    state = codec.decode(State, _from_format_1(saved) if saved["version"] == 1 else saved)
    if not _NAMESPACE.fullmatch(saved["namespace"]):
        raise ValueError("its namespace is not one of ours")
    if [node.id for node in state.nodes] != list(range(len(state.nodes))):
        raise ValueError("its nodes are out of order")
    return state


def _from_format_1(saved: dict[str, Any]) -> dict[str, Any]:
    """It had the queue in a list of its own, with each request's whole `wait`, and said `demand` for `resources`."""
    requests = [{**request, "wait_until": time.time() + request["wait"]} for request in saved["requests"]]
    groups = [{**group, "resources": group["demand"]} for group in saved["groups"] + requests]
    return {**saved, "version": 2, "groups": groups}


def _afresh(home: StateDir) -> State:
    """With the namespace of the last service if that is known, so that what it has left in Ray is found and ended."""
    state = State()
    with suppress(OSError, ValueError):
        namespace = home.read(NAMESPACE_FILE) or ""
        if _NAMESPACE.fullmatch(namespace):
            return replace(state, namespace=namespace)
    return state
