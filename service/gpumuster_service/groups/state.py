"""The state file, from which a service that is started again takes over the groups."""

import json
import secrets
from dataclasses import dataclass, field

from gpumuster_core import codec
from gpumuster_core.config.state_dir import StateDir
from gpumuster_core.errors import FileError
from gpumuster_core.link.membership import Access
from gpumuster_core.models import Node, Rank
from gpumuster_service.scheduler.request import ResourceRequest

FILE = "state.json"
VERSION = 1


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
    id: str
    name: str
    key: str | None
    demand: ResourceRequest
    ttl: float | None
    ranks: SavedRanks


@dataclass(frozen=True)
class SavedRequest:
    """A group that is not ready yet. It is asked for again."""

    id: str
    name: str
    key: str | None
    demand: ResourceRequest
    ttl: float | None
    wait: float


@dataclass(frozen=True)
class State:
    """`ray_session` tells whether the Ray cluster is still the one on which the groups were made."""

    version: int = VERSION
    namespace: str = field(default_factory=lambda: f"gpumuster-{secrets.token_hex(4)}")
    ray_session: str | None = None
    nodes: tuple[Node, ...] = ()
    groups: tuple[SavedGroup, ...] = ()
    requests: tuple[SavedRequest, ...] = ()
    starts: int = 0


def load(home: StateDir) -> State:
    path = home.path / FILE
    try:
        if (content := home.read(FILE)) is None:
            return State()
        saved = json.loads(content)
        if saved["version"] != VERSION:
            raise FileError(f"{path} has format {saved['version']}, and this gpumuster reads {VERSION}. Upgrade it.")
        return codec.decode(State, saved)
    except FileError:
        raise
    except (ValueError, TypeError, KeyError, OSError) as error:
        reason = str(error).splitlines()[0]
        raise FileError(f"{path} is damaged ({reason}). Remove it to start without the earlier groups.") from None


def save(home: StateDir, state: State) -> None:
    home.write(FILE, codec.encode(state).decode())
