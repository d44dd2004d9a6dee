"""The examples and the Python in the README and the guides are run."""

import re
import sys

import pytest

from support.examples import ExampleTests
from support.programs import ROOT, output_of, pointing_at
from support.servers import Serve

GUIDES = [
    "discover",
    "two-gpus-a-rank",
    "gather-rows",
    "files",
    "embeddings",
    "indexing",
    "share-an-object",
    "parallel-agents",
    "runs",
    "code-on-ranks",
    "graphs",
    "reinforcement-learning",
    "sharing",
]


def run_page(page, folder, env=None):
    """A block that starts with an import starts a new script."""
    blocks = re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    assert blocks
    for source in filter(None, re.split(r"^(?=import )", "\n".join(blocks), flags=re.MULTILINE)):
        (folder / "page.py").write_text(source)
        printed = output_of(sys.executable, folder / "page.py", env=env)
    return printed


def test_the_readme_prints_what_its_comments_say(tmp_path):
    promised = re.findall(r"print\(.*\)  # ((?:\[|tensor).*)", (ROOT / "README.md").read_text())
    assert run_page(ROOT / "README.md", tmp_path).splitlines()[-3:] == promised


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Serve(tmp_path_factory.mktemp("manual"), "--simulate", "2x4") as server:
        yield server


@pytest.mark.parametrize("guide", GUIDES)
def test_a_guides_code_runs(server, tmp_path, guide):
    run_page(ROOT / "docs" / f"{guide}.md", tmp_path, pointing_at(server))


class TestExamples(ExampleTests):
    @pytest.fixture
    def empty_cluster(self, server):
        with server.connect() as cluster:
            for group in cluster.groups():
                group.close()
            yield cluster
