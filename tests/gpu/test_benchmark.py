"""The GPU benchmark checks every result that it times. Here it runs for those checks, and not for its times."""

import sys

from support.programs import ROOT, output_of, pointing_at


def test_both_rows_give_the_right_results(empty_cluster):
    program = (
        "import gpumuster as gm; from benchmarks import gpu\n"
        "for row in gm.connect().group(gpus=1).run(gpu.on_rank, 100_000, 1)[0]: print(*row.timings, sep=' | ')"
    )
    assert output_of(sys.executable, "-c", program, cwd=ROOT, env=pointing_at(empty_cluster)).splitlines() == [
        "gpumuster | index_select and a pinned copy",
        "gpumuster | index_select with a bounds check",
    ]
