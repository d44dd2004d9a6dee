import pytest

from gpumuster_service import launch


@pytest.mark.parametrize(
    ("inherited", "exempt"),
    [
        ({}, "127.0.0.1,::1,localhost"),
        ({"no_proxy": "wiki.example"}, "wiki.example,127.0.0.1,::1,localhost"),
        ({"no_proxy": "wiki.example", "no_grpc_proxy": "rpc.example"}, "rpc.example,127.0.0.1,::1,localhost"),
    ],
)
def test_loopback_is_added_to_the_hosts_for_which_grpc_would_have_used_no_proxy(inherited, exempt):
    assert launch.proxy_exemption(inherited) == {"no_grpc_proxy": exempt}
