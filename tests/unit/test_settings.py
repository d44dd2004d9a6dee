import os

import pytest

from gpumuster_core.config.settings import Settings
from gpumuster_core.errors import InvalidError


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    for name in [name for name in os.environ if name.startswith("GPUMUSTER_")]:
        monkeypatch.delenv(name)


def test_a_given_value_beats_the_environment_and_that_beats_the_default(monkeypatch):
    for name, value in {"PORT": "8001", "GRACE": "3.5", "HOST": ""}.items():
        monkeypatch.setenv(f"GPUMUSTER_{name}", value)
    settings = Settings.read(port=8002)
    assert (settings.port, settings.grace, settings.host) == (8002, 3.5, "127.0.0.1")


@pytest.mark.parametrize(("simulate", "nodes"), [(None, []), ("2x4", [4, 4]), ("3", [3]), ("2x0", [0, 0])])
def test_simulate_gives_the_gpus_of_each_node(simulate, nodes):
    assert Settings.read(simulate=simulate).simulated_nodes == nodes


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"simulate": "0x4"}, "simulate: '0x4' is not NODESxGPUS"),
        ({"simulate": "2x"}, "simulate: '2x' is not NODESxGPUS"),
        ({"port": 65536}, "port: .*65535"),
        ({"keep_warm": -1}, "keep_warm: "),
        ({"token": " "}, "token: use printable ASCII"),
        ({"simulate": "2x4", "ray_address": "auto"}, "leave out either it or ray_address"),
    ],
)
def test_a_bad_setting_is_named(given, message):
    with pytest.raises(InvalidError, match=message):
        Settings.read(**given)


def test_the_token_is_trimmed_and_never_shown():
    settings = Settings.read(token="sesame\n")
    assert settings.token == "sesame"
    with pytest.raises(InvalidError) as caught:
        Settings.read(token="open sesame")
    assert "sesame" not in f"{settings!r} {settings} {caught.value}"


@pytest.mark.parametrize(
    ("given", "seconds"),
    [({}, 600), ({"keep_warm": 0}, 0), ({"ray_address": "auto"}, 0), ({"ray_address": "auto", "keep_warm": 7}, 7)],
)
def test_slots_stay_warm_by_default_only_on_a_ray_cluster_of_our_own(given, seconds):
    assert Settings.read(**given).keep_warm_seconds == seconds
