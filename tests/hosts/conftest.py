"""Hosts with networks of their own. The tests themselves run on the one named "client"."""

import pytest

from support.hosts import Rig


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    with Rig(tmp_path_factory.mktemp("rig")) as rig:
        rig.a, rig.b = rig.host("node-a"), rig.host("node-b")
        with rig.host("client").entered():
            yield rig
