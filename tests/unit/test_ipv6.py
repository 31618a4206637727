"""What listens on a pod's address, or connects to one, takes both families."""

import socket

import pytest

from rljob.actors import ray_node
from rljob.driver import on_ray
from rljob_api import launch
from rljob_api.ports import Ports
from tests.support import needs


@pytest.mark.parametrize(("host", "written"), [("127.0.0.1", "127.0.0.1"), ("::1", "[::1]")])
def test_the_driver_finds_a_listener_by_the_address_that_the_operator_writes(monkeypatch, host, written):
    if ":" in host and not socket.has_dualstack_ipv6():
        needs.missing("this machine has no IPv6")
    monkeypatch.setenv(launch.POD_IP, host)
    monkeypatch.setattr(Ports, "from_env", lambda _: Ports(sync=0))
    with on_ray._open_sync_socket() as listener:
        address = f"{written}:{listener.getsockname()[1]}"
        assert ray_node._is_listening(address)
