"""Tests of the examples that take a cluster's URL. They run on simulated GPUs, and again in the GPU suite."""

import json
import shutil
import sys

import pytest
from huggingface_hub import try_to_load_from_cache
from safetensors import safe_open

from support.programs import EXAMPLES, output_of, pointing_at
from support.values import bits, counting
from support.waiting import require

ROWS = counting(80, 5)[[0, 20, 30, 45, 75]].tolist()
MINILM_KEY = "embeddings.word_embeddings.weight"


def minilm_file():
    path = try_to_load_from_cache("sentence-transformers/all-MiniLM-L6-v2", "model.safetensors")
    require(isinstance(path, str), 'the model that "make model" downloads')
    return path


class ExampleTests:
    @pytest.fixture
    def example(self, empty_cluster):
        def run(name, gpus=8, nodes=1, **options):
            topology = empty_cluster.topology()
            if len(topology.gpus) < gpus or len(topology.nodes) < nodes:
                pytest.skip(f"needs {gpus} GPUs on {nodes} or more nodes")
            env = pointing_at(empty_cluster, HF_HUB_OFFLINE="1")
            printed = output_of("bash" if name.endswith(".sh") else sys.executable, EXAMPLES / name, env=env, **options)
            assert empty_cluster.groups() == []
            return printed.splitlines()

        return run

    def test_discover(self, example):
        assert example("discover.py", nodes=2) == [
            "node 0 has GPUs [0, 1, 2, 3]",
            "node 1 has GPUs [4, 5, 6, 7]",
            "all_reduce: tensor([10])",
            "all_gather: tensor([1, 2, 2, 3, 3, 3])",
            "GPUs 1, 2 and 6 add up to [9, 9, 9]",
        ]

    def test_two_gpus_a_rank(self, example):
        assert example("two_gpus_a_rank.py", nodes=2) == [
            f"rank {r}: GPUs {[2 * r, 2 * r + 1]}, local world size 2" for r in range(4)
        ]

    def test_gather_rows(self, example):
        from_rank, about, rows = example("gather_rows.py")
        assert from_rank == "[rank 0] first column: [0, 100, 150, 225, 375]"
        assert "(80, 5)" in about
        assert json.loads(rows) == ROWS

    def test_curl(self, example):
        require(shutil.which("curl"), "curl")
        topology, group, reduced, _, gathered = map(json.loads, filter(None, example("rest.sh", nodes=2)))
        assert (len(topology["nodes"]), group["world_size"], reduced["result"]["data"]) == (2, 8, [36])
        assert gathered["data"] == ROWS

    def test_a_real_embedding_table_equals_its_file_bit_for_bit(self, example, empty_cluster):
        path = minilm_file()
        about, *findings = example("embedding_lookup.py", gpus=2, nodes=2)
        assert "(30522, 384)" in about
        assert "on 2 nodes" in about
        assert findings[0] == "king is nearest to queen"
        assert findings[2:] == ["banana is nearest to mango", "mango is nearest to banana", "same as in the file: True"]
        table = empty_cluster.group(gpus=2, strategy="spread").load("words", path, MINILM_KEY)
        with safe_open(path, "pt") as file:
            assert bits(table[:]) == bits(file.get_tensor(MINILM_KEY))

    def test_parallel_agents_learn(self, example):
        _, *returns = example("parallel_agents.py", gpus=2, timeout=220)
        before, after = (int(line.split()[-2]) for line in returns)
        assert before < 35  # Random play gets 22.
        assert after > 150

    def test_embeddings_are_trained_on_3_ranks_and_go_on_from_there_on_2(self, example):
        first, second = ([float(word) for word in line.split()[-3::2]] for line in example("train_an_embedding.py", 3))
        assert first[0] > 1.5
        assert max(first[1], second[0]) < 0.2
        assert second[1] < second[0]

    def test_a_model_trains_from_a_table_that_is_saved_on_4_ranks_and_reopened_on_3(self, example):
        loss, *reopened = example("train_from_a_table.py", gpus=4)
        assert float(loss.split()[2]) > 1 > 0.01 > float(loss.split()[4])
        assert reopened == ["shards: [1334, 1333, 1333]", "same as before: True"]

    def test_a_graph_model_learns_from_sampled_neighbours(self, example):
        graph, accuracy = example("train_a_graph_model.py", gpus=2, nodes=2)
        assert graph == "GraphStore('links', num_nodes=2000, num_edges=40000)"
        before, after = (int(word[:-1]) for word in accuracy.split() if word.endswith("%"))
        assert before < 50 < 85 < after
