"""The benchmarks that put the product's inner parts together themselves. Nothing is timed here."""

import sys

from support.programs import ROOT, output_of


def printed_by(program):
    return output_of(sys.executable, "-c", program, cwd=ROOT).splitlines()


def test_bare_node_servers_hold_a_table_and_end():
    program = """
import numpy as np, psutil
from benchmarks.nodes import table_on
with table_on(2) as table:
    print(table.gather(np.array([999_999, 0]))[:, 0].tolist(), len(psutil.Process().children()))
print(psutil.Process().children())
"""
    assert printed_by(program) == ["[999999.0, 0.0] 2", "[]"]


def test_a_service_with_stand_in_nodes_makes_groups():
    program = """
from benchmarks.stand_ins import stand_in_cluster
with stand_in_cluster(3) as (cluster, _):
    cluster.group(gpus=16, detach=True)
    print(sum(bool(gpu.groups) for gpu in cluster.topology().gpus))
"""
    assert printed_by(program) == ["16"]


def test_the_routes_answer_for_a_cluster_on_paper():
    program = "from benchmarks import growth; print(*growth.routes(48), sep=', ')"
    assert printed_by(program) == ["GET /v1/topology, POST /v1/dry-run, GET /v1/groups"]
