"""The phases of a group's life. docs/architecture.md has the diagram."""

from dataclasses import dataclass, field
from enum import Enum, auto

from gpumuster_core.errors import Error


class Phase(Enum):
    QUEUED = auto()
    RESERVING = auto()
    STARTING = auto()
    FORMING = auto()
    ADOPTING = auto()  # A new service asks the ranks what they are doing.
    IDLE = auto()  # Ready, or with an `error` failed.
    RUNNING = auto()
    DRAINING = auto()  # The run is over, and ranks that are still busy get `grace`.
    CHECKING = auto()  # Which ranks have to be replaced?
    ENDING = auto()  # Those ranks, or after a death the ones that stayed busy.
    RELEASING = auto()
    GONE = auto()


@dataclass
class Recovery:
    """A new process group, with new processes for the ranks in `replace`. Only a restart or a retry revives the dead.

    `first_error` is why a first try went wrong.
    """

    replace: set[int] = field(default_factory=set)
    revives: bool = False
    first_error: Error | None = None
