"""The commands for sharded tensors and collectives."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

import gpumuster as gm
from gpumuster._cli.terminal import GroupName, Json, Url, integers, show
from gpumuster_core import text
from gpumuster_core.models import TensorInfo

app = typer.Typer(help="Load, read, save and drop a group's sharded tensors.", no_args_is_help=True)

Name = Annotated[str, typer.Argument(metavar="NAME", help="The tensor's name.")]


@app.command()
def load(
    group: GroupName,
    name: Name,
    path: Annotated[list[str], typer.Argument(help="Files, folders, URLs or patterns, whose rows are joined.")],
    key: Annotated[
        list[str] | None, typer.Option(help="Which of a file's tensors. Repeat it for several columns.")
    ] = None,
    dtype: Annotated[str | None, typer.Option(help="Convert the values to this dtype.")] = None,
    device: Annotated[str, typer.Option(metavar="cpu|cuda", help="Where the shards are kept.")] = "cpu",
    replace: Annotated[bool, typer.Option("--replace", help="Take the place of a tensor with this name.")] = False,
    as_json: Json = False,
    url: Url = None,
) -> None:
    """Make a tensor from files, split by rows over the ranks."""
    chosen = key[0] if key and len(key) == 1 else key or None
    with gm.connect(url) as cluster:
        info = cluster.find(group).load(name, path, chosen, dtype=dtype, device=device, replace=replace)._table.info
    show(info, as_json, _table([info]))


@app.command("list")
def list_tensors(group: GroupName, as_json: Json = False, url: Url = None) -> None:
    """List a group's tensors."""
    with gm.connect(url) as cluster:
        infos = cluster._client.get(list[TensorInfo], f"{cluster.find(group)._path}/tensors")
    show(infos, as_json, _table(infos) if infos else f"Group {group} has no tensors.")


@app.command(context_settings={"ignore_unknown_options": True})  # Or -1 would be taken for an option.
def gather(
    group: GroupName,
    name: Name,
    rows: Annotated[list[str], typer.Argument(help="Row numbers, such as 0,20,30 or 0-9 or -1.")],
    as_json: Json = False,
    url: Url = None,
) -> None:
    """Print rows of a tensor, one on each line."""
    from gpumuster_core.serialization.json_values import to_json

    with gm.connect(url) as cluster:
        found = to_json(cluster.find(group).tensor(name)[integers(",".join(rows), "The rows")])
    show(found, as_json, *map(json.dumps, found["data"]))


@app.command()
def save(
    group: GroupName, name: Name, path: Annotated[Path, typer.Argument(help="A folder.")], url: Url = None
) -> None:
    """Save a tensor, so that it can be loaded on any number of ranks."""
    with gm.connect(url) as cluster:
        cluster.find(group).tensor(name).save(path)


@app.command()
def drop(group: GroupName, name: Name, url: Url = None) -> None:
    """Free a tensor's memory and its name."""
    with gm.connect(url) as cluster:
        gm.drop(cluster.find(group).tensor(name))


def collective(
    group: GroupName,
    kind: Annotated[
        str, typer.Argument(metavar="COLLECTIVE", help="all_reduce, all_gather, broadcast, barrier and so on.")
    ],
    inputs: Annotated[str, typer.Argument(help="JSON with one input for each rank, or a tensor's name.")] = "[]",
    op: Annotated[str, typer.Option(metavar="sum|avg|min|max|product", help="How values are combined.")] = "sum",
    root: Annotated[int, typer.Option(help="The rank that sends or receives.")] = 0,
    dtype: Annotated[str | None, typer.Option(help="The dtype of JSON inputs.")] = None,
    into: Annotated[str | None, typer.Option(help="Keep the outputs as a tensor of this name.")] = None,
    as_json: Json = False,
    url: Url = None,
) -> None:
    """Run a collective, such as: gpumuster collective g all_reduce '[[1], [2]]'"""
    try:
        given = json.loads(inputs) if inputs.lstrip().startswith("[") else inputs
    except ValueError as error:
        raise gm.InvalidError(f"The inputs are not valid JSON: {error}.") from None
    body = {"collective": kind.replace("-", "_"), "inputs": given, "op": op, "root": root, "dtype": dtype, "into": into}
    with gm.connect(url) as cluster:
        reply = cluster._client.post(dict[str, Any], f"{cluster.find(group)._path}/collectives", body)
    lines = [f"[rank {rank}] {json.dumps(result['data'])}" for rank, result in enumerate(reply.get("results", ()))]
    if "result" in reply:
        lines.append(json.dumps(reply["result"]["data"]))
    if into:
        lines.append(f"Kept as {into}.")
    show(reply, as_json, *lines)


def _table(infos: list[TensorInfo]) -> list[tuple[object, ...]]:
    rows = [(info.name, info.shape, info.dtype, info.device, text.some(s.rows for s in info.shards)) for info in infos]
    return [("Name", "Shape", "Dtype", "Device", "Rows by rank"), *rows]
