"""What leaves a slot beside its gateway. The test plays the guest, on stand-in hosts."""

import socket

import pytest

from aenv.sandbox.egress import policy_of
from aenv.storage.records import NetworkSettings, ProxySettings
from aenv.vm.network.nics import WORKLOAD
from tests.api import fake_network
from tests.api.fake_network import HOST
from tests.vm.network.test_slot_reuse import connections, open_pool, send_udp

BY_NAME = NetworkSettings(allow_internet=False, allow_out=("a.test",), dns_servers=(HOST,))
UNFILTERED = BY_NAME.replace(allow_out=("a.test", WORKLOAD.host_address))
PROXY = ProxySettings(address="proxy.test:1080")
DNS, DNS_OVER_QUIC = 53, 853


@pytest.mark.parametrize(
    ("network", "expected"),
    [
        pytest.param(BY_NAME, set(), id="filtered DNS"),
        pytest.param(UNFILTERED, {DNS}, id="unfiltered DNS"),
        pytest.param(UNFILTERED.replace(proxy=PROXY), {DNS}, id="a proxy and name servers"),
        pytest.param(NetworkSettings(proxy=PROXY), set(), id="a proxy"),
        pytest.param(NetworkSettings(rules={"a.test": ()}), {DNS, DNS_OVER_QUIC}, id="a rule"),
    ],
)
async def test_the_datagrams_that_leave_directly(network, expected):
    left = set()
    with fake_network.other_hosts():
        async with open_pool() as pool, pool.slots.take() as slot:
            await slot.set_egress(policy_of(network).firewall)
            for port in DNS, DNS_OVER_QUIC:
                with socket.socket(type=socket.SOCK_DGRAM) as server:
                    server.bind((HOST, port))
                    before = connections(pool.hub)
                    send_udp(slot, (HOST, port), b"hello")
                    if connections(pool.hub) > before:
                        left.add(port)
    assert left == expected
