"""The options that say what a group needs, which `group create` and `run` share."""

from typing import Annotated, Any

import typer

import gpumuster as gm
from gpumuster._cli.terminal import integers

Gpus = Annotated[str | None, typer.Option(help='A count, ids such as 1,2,6 or 0-3, or all. For one id, write "3,".')]
GpusPerRank = Annotated[float | None, typer.Option(help="2 or more, or a fraction such as 0.25.")]
Ranks = Annotated[int | None, typer.Option(help="The number of ranks. Alone, it makes a group without GPUs.")]
RanksPerNode = Annotated[int | None, typer.Option(help="The most ranks on one node.")]
CpusPerRank = Annotated[int | None, typer.Option(help="CPUs to book for each rank.")]
Model = Annotated[str | None, typer.Option(help="Only GPUs with this in the name of their model.")]
MinMemory = Annotated[str | None, typer.Option(help="Only GPUs with this much memory, such as 40GiB.")]
Strategy = Annotated[str | None, typer.Option(metavar="pack|spread", help="Use the fewest nodes, or the most.")]
Wait = Annotated[float | None, typer.Option(help="Seconds to spend in the queue if the GPUs are taken.")]
Name = Annotated[str | None, typer.Option(help="What others can find the group by.")]
MemoryPerRank = Annotated[str | None, typer.Option(help="With --ranks, share GPUs: so much for each, such as 4GiB.")]
Priority = Annotated[int | None, typer.Option(help="A higher one goes first, and may preempt. 0 by default.")]
Preemptible = Annotated[bool | None, typer.Option("--preemptible", help="Let a higher priority take the GPUs.")]


def terms_of(options: dict[str, Any]) -> dict[str, Any]:
    from pydantic import ByteSize, TypeAdapter, ValidationError

    known = "gpus name gpus_per_rank ranks ranks_per_node cpus_per_rank model min_memory strategy memory_per_rank wait"
    known += " priority preemptible idle_timeout"
    terms = {name: options[name] for name in known.split() if options.get(name) is not None}
    if "gpus" in terms:
        terms["gpus"] = parse_gpus(terms["gpus"])
    for name in terms.keys() & {"min_memory", "memory_per_rank"}:
        try:
            terms[name] = int(TypeAdapter(ByteSize).validate_python(terms[name]))
        except ValidationError:
            option = name.replace("_", "-")
            raise gm.InvalidError(f"--{option} takes a size such as 40GiB, not {terms[name]!r}.") from None
    return terms


def parse_gpus(given: str) -> Any:
    if given == "all":
        return given
    return int(given) if given.removeprefix("-").isdecimal() else integers(given, "--gpus")
