"""The bodies of requests. A field that is misspelt or of the wrong type is refused, never ignored or converted."""

import os
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    WrapValidator,
    model_validator,
)

from gpumuster_core import limits
from gpumuster_core.models import Device, TensorInfo
from gpumuster_core.rows.collectives import Collective, Op
from gpumuster_service.scheduler.request import Strategy


def _or_say(message: str) -> WrapValidator:
    """One sentence for a union, in place of one for each of its members."""

    def validate(value: Any, inner: Callable[[Any], Any]) -> Any:
        try:
            return inner(value)
        except ValidationError:
            raise ValueError(message) from None

    return WrapValidator(validate)


def _fit_for_the_system(value: str) -> str:
    if "\0" in value:
        raise ValueError("A NUL character cannot be passed to a process or be part of a path")
    try:
        os.fsencode(value)
    except UnicodeEncodeError:
        raise ValueError("It has a character that cannot be passed to a process or be part of a path") from None
    return value


Count = Annotated[int, Field(gt=-(10**9), lt=10**9)]
Seconds = Annotated[float, Field(gt=0, le=10**9)]
Text = Annotated[str, AfterValidator(_fit_for_the_system)]
Variables = dict[Annotated[str, Field(pattern=r"^[^=\x00]+$")], Text]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class Choice(Body):
    """Which GPUs or CPUs a group needs."""

    gpus: Annotated[Count | list[Count] | Literal["all"] | None, _or_say('Give a count, a list of ids, or "all"')] = (
        None
    )
    gpus_per_rank: float | None = Field(None, gt=-(10**9), lt=10**9)
    ranks: Count | None = None
    ranks_per_node: Count | None = None
    cpus_per_rank: Count | None = None
    model: str | None = Field(None, description="Part of the name of the GPUs' model, in any case.")
    min_memory: int = Field(0, ge=0, lt=1 << 63, description="The least memory of each GPU, in bytes.")
    strategy: Strategy = "pack"
    memory_per_rank: int | None = Field(
        None, gt=-(1 << 63), lt=1 << 63, description="Bytes of a GPU for each of `ranks`, which then share GPUs."
    )


class Claim(Choice):
    """What groups and jobs have in common."""

    name: str | None = None
    priority: Count = Field(0, description="A higher one goes first, and may take the GPUs of preemptible groups.")
    preemptible: bool = Field(False, description="A request with a higher priority may take its GPUs.")


class GroupRequest(Claim):
    wait: float = Field(0, ge=0, le=10**9, description="Seconds that the request may spend in the queue.")
    ttl: Seconds = Field(3600, description="The group is released this many seconds after its lease was last renewed.")
    detach: bool = Field(False, description="Keep the group until it is released.")
    idle_timeout: Seconds | None = Field(
        None, description="The group is released after this long with no run, no call, and no row read or written."
    )


class JobRequest(Claim):
    command: list[Text] = Field(min_length=1, description="A program and its arguments. No shell is used.")
    wait: float = Field(10**9, ge=0, le=10**9, description="Seconds that it may spend in the queue.")
    env: Variables = {}
    working_dir: Text | None = Field(None, description="A folder that the nodes have.")
    timeout: Seconds | None = Field(None, description="Counted from when the ranks are ready.")
    retries: int = Field(0, ge=0, le=1000, description="How often to restart and try again when a rank dies.")


class FramedJobRequest(JobRequest):
    """From the SDK, which sends the user's files beside it."""

    client_dir: Text | None = None


class UserChange(Body):
    max_gpus: float | None = Field(None, ge=0, lt=10**9, description="The quota. With null there is none.")
    max_priority: Count = Field(0, ge=0, description="The highest priority that the user may ask for.")


class NewUser(UserChange):
    name: str


class Token(BaseModel):
    token: str


class DrainRequest(Body):
    reason: str | None = Field(None, max_length=500, description="It is shown with the node.")


class RestartRequest(Body):
    ranks: list[int] = Field([], description="Living ranks to replace, besides the dead ones.")


class RunRequest(Body):
    id: str | None = Field(None, description="Sending a run again with the same id does not start it again.")
    name: str | None = Field(None, min_length=1, max_length=200)
    command: list[Text] | None = Field(None, min_length=1, description="A program and its arguments. No shell is used.")
    function: str | None = Field(None, description="A cloudpickle of a function, in base64.")
    python: str | None = Field(None, description='The version that pickled the function, such as "3.11".')
    args: list[Any] = []
    kwargs: dict[str, Any] = {}
    env: Variables = {}
    working_dir: Text | None = Field(None, description="A folder that the nodes have.")
    timeout: Seconds | None = None
    retries: int = Field(0, ge=0, le=1000, description="How often to restart and try again when a rank dies.")
    ranks: list[int] | None = Field(
        None, description="Call the function on these ranks only. Results are in this order."
    )


class FramedRunRequest(RunRequest):
    """From the SDK, which sends the function and the user's files beside it. Nodes may lack `client_dir`."""

    client_dir: Text | None = None


class TensorJson(BaseModel):
    shape: list[int]
    dtype: str
    data: Any


class CollectiveRequest(Body):
    collective: Collective
    inputs: Annotated[list[Any] | str, _or_say("Give a list with one tensor for each rank, or a tensor's name")] = []
    dtype: str | None = None
    op: Op = "sum"
    root: int = 0
    into: str | None = Field(None, description="Keep the outputs on the ranks, as the shards of a tensor of this name.")
    timeout: Seconds = limits.SLOW_SECONDS


class CollectiveReply(BaseModel):
    """`result` if there is one output, `results` if there is one for each rank, and `tensor` after `into`."""

    result: TensorJson | None = None
    results: list[TensorJson] | None = None
    tensor: TensorInfo | None = None


class TensorRequest(Body):
    """Give `data`, or `shape` for zeros, or the `path` of files that the group's first node can see."""

    data: Any = None
    shape: list[int] | None = None
    dtype: str | None = Field(None, description="The values of files are converted to it.")
    path: Annotated[
        Text | Annotated[list[Text], Field(min_length=1)] | None,
        _or_say("Give a path, or a list of paths, without NUL"),
    ] = Field(None, description="A file, a folder, a URL, a pattern, or a list of these, whose rows are joined.")
    key: Annotated[
        str | Annotated[list[str], Field(min_length=1)] | None, _or_say("Give a key, or a list of columns")
    ] = Field(None, description="Which tensor of a file. For Parquet and Arrow, a column or a list of columns.")
    replace: bool = Field(False, description="Take the place of a tensor with this name, once the new one is whole.")
    device: Device = Field("cpu", description='"cuda" keeps each shard on the GPU of its rank.')

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.path is not None) == (self.data is not None or self.shape is not None):
            raise ValueError('Give one of "data", "shape" and "path"')
        if self.path is None and self.key is not None:
            raise ValueError('"key" chooses a tensor in a file, so it needs "path"')
        return self


class GatherRequest(Body):
    rows: Any = Field(description="Row numbers, which may be negative, repeated and nested.", examples=[[0, 20, 30]])


class WriteRequest(GatherRequest):
    values: Any = Field(description="One row for each of `rows`, or anything that broadcasts to that.", examples=[0])


class SaveRequest(Body):
    path: Text = Field(min_length=1, description="A folder on the cluster.", examples=["/shared/table"])


class CallRequest(Body):
    """An object with just "shape", "dtype" and "data" arrives as a tensor."""

    args: list[Any] = []
    kwargs: dict[str, Any] = {}
    rank: int | None = Field(None, description="Call only this instance of a spawn.")
    timeout: Seconds = limits.SLOW_SECONDS


class CallReply(BaseModel):
    """`result` from one rank, or `results` from all ranks of a spawn."""

    result: Any = None
    results: list[Any] | None = None


class ObjectInfo(BaseModel):
    """A spawn has no `rank`."""

    name: str
    type: str
    rank: int | None
    methods: list[str]
