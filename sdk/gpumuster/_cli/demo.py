"""A tour on a simulated cluster."""

from rich.console import Console

import gpumuster as gm

ROWS = [0, 20, 30, 45, 75]


def demo(console: Console) -> None:
    def say(message: object) -> None:
        console.print(str(message), markup=False, highlight=False, soft_wrap=True)

    def step(message: str) -> None:
        console.print(f"\n{message}", style="bold", markup=False, highlight=False, soft_wrap=True)

    step("1. Start a simulated cluster: gm.local(nodes=2, gpus_per_node=4)")
    with console.status("Starting"):
        cluster = gm.local(nodes=2, gpus_per_node=4, keep_warm=0, progress=lambda doing: say(f"{doing}..."))
    with cluster:
        say(cluster.topology())

        step("2. Take all of it as a torch process group: cluster.group(gpus=8)")
        say("Starting 8 ranks...")
        with console.status("Each imports torch"):
            import torch

            group = cluster.group(gpus=8, name="demo")
        say(group)

        step("3. Add up 1 to 8, one number from each rank: group.all_reduce(inputs)")
        say(group.all_reduce([torch.tensor([rank + 1]) for rank in range(8)]))

        def stitch() -> gm.ShardedTensor:
            me = gm.here()
            return me.stitch("table", torch.arange(50 * me.rank, 50 * (me.rank + 1)).view(10, 5))

        step('4. Stitch eight 10×5 shards into one 80×5 tensor: gm.here().stitch("table", my_rows)')
        table = group.run(stitch)[0]
        say(table)

        step(f"5. Gather rows from both nodes: table[{ROWS}]")
        say(table[ROWS])
    say("\nThe cluster has been stopped.")
