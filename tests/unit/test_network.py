from types import SimpleNamespace

import psutil
import pytest

from gpumuster_core.errors import InvalidError
from gpumuster_core.system import network

INTERFACES = {
    "lo": ["127.0.0.1", "::1"],
    "docker0": ["172.17.0.1"],
    "wlan0": ["192.0.2.7", "fe80::7%wlan0", "2001:db8::7"],
}


@pytest.fixture
def laptop(monkeypatch):
    listed = {name: [SimpleNamespace(address=one) for one in addresses] for name, addresses in INTERFACES.items()}
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: listed)


@pytest.mark.parametrize(
    ("address", "interface"),
    [
        ("192.0.2.7", "wlan0"),
        ("172.17.0.1", "docker0"),
        ("2001:db8::7", "wlan0"),
        ("fe80::7", "wlan0"),
        ("127.0.1.1", "lo"),
        ("localhost", "lo"),
    ],
)
def test_the_interface_is_the_one_that_owns_the_address(laptop, address, interface):
    assert network.interface_of(address) == interface


def test_an_address_of_another_machine_is_refused_with_those_of_this_one(laptop):
    with pytest.raises(InvalidError, match=r"has the address 192\.0\.2\.70\. .*192\.0\.2\.7 \(wlan0\)"):
        network.interface_of("192.0.2.70")


def test_this_machine_reaches_itself_through_loopback():
    assert network.interface_of(network.address_towards("127.0.0.1")) == "lo"


def test_only_loopback_counts_as_loopback():
    hosts = ["localhost", "127.0.1.1", "::1", "0.0.0.0", "192.0.2.7", "localhost.example", "", None]
    assert list(filter(network.is_loopback, hosts)) == hosts[:3]


def test_a_listener_is_bound_to_its_address_alone():
    with network.listen("127.0.0.1") as listener:
        assert listener.getsockname()[0] == "127.0.0.1"


def test_an_ipv6_host_is_put_in_brackets():
    assert (network.host_and_port("::1", 80), network.host_and_port("node-a", 81)) == ("[::1]:80", "node-a:81")


def test_this_machine_is_loopback_and_the_addresses_of_its_interfaces(laptop):
    hosts = ["localhost", "127.0.1.1", "0.0.0.0", "192.0.2.7", "2001:db8::7", "192.0.2.70", "node-a", None]
    assert list(filter(network.is_this_machine, hosts)) == hosts[:5]
