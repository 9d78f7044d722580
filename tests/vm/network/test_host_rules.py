"""The operator's lists, tried from a slot on stand-in hosts in namespaces with no way out."""

import socket
import subprocess
from contextlib import asynccontextmanager
from ipaddress import IPv4Network

import pytest

from aenv.vm import linux
from aenv.vm.isolation.child_processes import open_launcher
from aenv.vm.network.hub import open_hub
from aenv.vm.network.slots import SlotPool
from tests.api import fake_network
from tests.api.fake_network import HOST, OTHER_PUBLIC, PERMITTED, PORT, PUBLIC

SIBLING = "10.8.0.9"
IN_CLOUDS = ("34.118.239.200", "161.26.200.200", "166.11.200.200")
ALL = {PUBLIC, OTHER_PUBLIC, PERMITTED, SIBLING, HOST, *IN_CLOUDS}


@pytest.fixture(scope="module", autouse=True)
def stand_ins():
    assert output("ip route show default") == ""
    with fake_network.other_hosts(SIBLING, *IN_CLOUDS), fake_network.greeter(HOST):
        yield


def output(command):
    return subprocess.check_output(command, shell=True, text=True)


@asynccontextmanager
async def open_slot(permitted=(), denied=()):
    lists = ([IPv4Network(each) for each in networks] for networks in (permitted, denied))
    async with (
        open_launcher() as launcher,
        open_hub(launcher, *lists) as hub,
        SlotPool(hub, 0, None).take() as slot,
    ):
        yield hub.namespace, slot.namespace


def reachable(namespace, addresses=ALL):
    """Try to connect. A block must reject: a dropped packet fails the test."""
    reached = set()
    for address in addresses:
        with linux.inside("net", namespace), socket.socket() as client:
            client.settimeout(30)
            try:
                client.connect((address, PORT))
            except ConnectionRefusedError:
                continue
        reached.add(address)
    return reached


@pytest.mark.parametrize(
    ("permitted", "denied", "expected"),
    [
        ([], [], {PUBLIC, OTHER_PUBLIC}),
        (["0.0.0.0/0"], [], ALL),
        ([], [PUBLIC], {OTHER_PUBLIC}),
        (["0.0.0.0/0"], [HOST, SIBLING], ALL - {HOST, SIBLING}),
        ([PERMITTED, IN_CLOUDS[0]], ["0.0.0.0/0"], {PERMITTED, IN_CLOUDS[0]}),
        ([PUBLIC, "10.8.0.0/24"], [PUBLIC, "10.8.0.0/24"], {OTHER_PUBLIC}),
        (["10.0.0.0/8", SIBLING], ["10.8.0.0/16"], {PUBLIC, OTHER_PUBLIC, SIBLING}),
        # Two neighbours are not one wider network.
        (["10.8.0.8/31"], [PERMITTED, SIBLING], {PUBLIC, OTHER_PUBLIC}),
    ],
)
async def test_the_narrowest_entry_decides_and_a_tie_denies(permitted, denied, expected):
    async with open_slot(permitted, denied) as (_, slot):
        assert reachable(slot) == expected


async def test_long_lists_are_taken():
    many = [f"10.{100 + n // 128}.{n % 128 * 2}.0/24" for n in range(4095)]
    async with open_slot([*many, PERMITTED], [*many, PUBLIC]) as (_, slot):
        assert reachable(slot) == {PERMITTED, OTHER_PUBLIC}


async def test_azures_host_agent_is_in_the_rule_that_refuses_the_other_clouds():
    async with open_slot():
        ruleset = " ".join(output("nft list ruleset").split())
    rule = ruleset.partition("34.118.224.0/20")[2].partition("}")
    assert " 168.63.129.16," in rule[0]
    assert rule[2].startswith(" goto refuse")


@pytest.mark.parametrize(
    ("named", "permitted", "denied", "is_reached"),
    [
        (PUBLIC, [], [], True),
        (PUBLIC, [], [PUBLIC], False),
        (PUBLIC, [], [OTHER_PUBLIC], False),
        (IN_CLOUDS[0], [], [], False),  # A Service with a public endpoint.
        (SIBLING, [], [], False),
        (SIBLING, [SIBLING], [], True),
    ],
)
async def test_a_translated_address_is_denied_under_either_name(
    named, permitted, denied, is_reached
):
    output(
        "nft 'add table ip services; add chain ip services translate "
        "{ type nat hook prerouting priority dstnat; }; "
        f"add rule ip services translate ip daddr {named} dnat to {OTHER_PUBLIC}'"
    )
    try:
        async with open_slot(permitted, denied) as (_, slot):
            assert bool(reachable(slot, [named])) == is_reached
    finally:
        output("nft delete table ip services")


async def test_the_hub_learns_no_neighbour_from_a_slot():
    async with open_slot() as (hub, slot):
        assert reachable(slot, [PUBLIC]) == {PUBLIC}
        with linux.inside("net", hub):
            (entry,) = (x for x in output("ip -4 neighbour").splitlines() if " dev slot" in x)
        assert entry.split()[-1] == "PERMANENT"
