"""The command that attaches pdb to ranks at breakpoints."""

from typing import Annotated

import typer

import gpumuster as gm
from gpumuster._cli.terminal import GroupName, Url


def debug(
    group: GroupName,
    rank: Annotated[int | None, typer.Option(help="Only this rank. By default, each one that waits.")] = None,
    url: Url = None,
) -> None:
    """Open pdb on ranks that are at a breakpoint(), or wait for one. Commands may also come through a pipe."""
    from gpumuster_core.debugging import console, watching

    with gm.connect(url) as cluster:
        found = cluster.find(group)
        ranks = range(found.world_size)
        if rank is not None and rank not in ranks:
            raise gm.InvalidError(f"Group {found.name!r} has no rank {rank}. Its ranks are 0 to {ranks[-1]}.")
        user = console.find()
        if user is None:
            raise gm.InvalidError("pdb has no input. Run this in a terminal's foreground, or pipe commands in.")
        watching.debug(found._link, ranks if rank is None else [rank], user, found.info)
