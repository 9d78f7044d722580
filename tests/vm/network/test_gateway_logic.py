"""The gateway's parsers, decisions and pace, without a network."""

import ssl
from contextlib import suppress
from ipaddress import IPv4Address, IPv4Network

import pytest
import trio

from aenv.domains import best_match
from aenv.sandbox.egress import policy_of
from aenv.storage.records import NetworkSettings, ProxySettings
from aenv.vm.network.gateway.opening import MAX_SIZE, UNKNOWN, Opening, parse_opening
from aenv.vm.network.gateway.policy import Policy
from aenv.vm.network.gateway.streams import BURST_SECONDS, Pacer, Work
from aenv.vm.network.rules import EVERYWHERE, Egress, may_reach

CLOSED = NetworkSettings(allow_internet=False)


def client_hello(name, version=ssl.TLSVersion.MAXIMUM_SUPPORTED):
    context, sent = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), ssl.MemoryBIO()
    context.check_hostname, context.maximum_version = False, version
    with suppress(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), sent, server_hostname=name).do_handshake()
    return sent.read()


def in_records(message, size):
    pieces = (message[at : at + size] for at in range(0, len(message), size))
    return b"".join(b"\x16\3\1" + len(each).to_bytes(2) + each for each in pieces)


def counted(data, size):
    return len(data).to_bytes(size) + data


def hello_with(*lists_of_names):
    lists = (b"".join(b"\0" + counted(x, 2) for x in names) for names in lists_of_names)
    extensions = b"".join(b"\0\0" + counted(counted(each, 2), 2) for each in lists)
    body = b"\3\3" + bytes(32) + b"\0" + counted(b"\x13\1", 2) + b"\1\0" + counted(extensions, 2)
    return in_records(b"\1" + counted(body, 3), 1000)


@pytest.mark.parametrize("version", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3], ids=str)
def test_a_client_hello_gives_its_name_however_it_is_cut(version):
    hello = client_hello("API.test", version)
    for data in hello, in_records(hello[5:], 30):
        assert {parse_opening(data[:end]) for end in range(1, len(data))} == {None}
        assert parse_opening(data) == parse_opening(data + b"early") == Opening("tls", "api.test")
    assert parse_opening(client_hello(None, version)) == Opening("tls", None)


def test_what_could_have_two_names_has_none():
    assert parse_opening(hello_with([b"a.test"])).name == "a.test"
    for data in (
        hello_with([b"a.test", b"b.test"]),
        hello_with([b"a.test"], [b"b.test"]),
        hello_with([b"b.test\0.a.test"]),
        hello_with([b"b.test/.a.test"]),
        in_records(client_hello("a.test")[5:], 1),
        b"GET / HTTP/1.1\r\nHost: a.test\r\nHost: b.test\r\n\r\n",
        b"GET / HTTP/1.1\r\nHost: a.test:1@b.test\r\n\r\n",
        b"GET http://b.test/ HTTP/1.1\r\nHost: a.test\r\n\r\n",
        b"CONNECT b.test:443 HTTP/1.1\r\nHost: a.test\r\n\r\n",
        b"GET / HTTP/1.0\r\n\r\n",
    ):
        assert parse_opening(data).name is None, data


def test_another_protocol_is_known_at_once_and_a_head_is_bounded():
    for data in b"SSH-2.0-x\r\n", b"\0\0\0\x08", b"PING\r\n", b"PRI * HTTP/2.0\r\n", b"\x16\0":
        assert parse_opening(data) == UNKNOWN
    head = b"GET / HTTP/1.1\r\nHost: A.test.:8080\r\nX: "
    assert {parse_opening(head[:end]) for end in range(1, len(head))} == {None}
    assert parse_opening(head + b"y\r\n\r\n") == Opening("http", "a.test")
    assert parse_opening(head.ljust(MAX_SIZE, b"y")) == UNKNOWN


def test_a_name_wins_over_wildcards_and_a_longer_one_over_a_shorter():
    patterns = {"a.b.c", "*.b.c", "*.c"}
    names = "a.b.c", "x.a.b.c", "b.c", "ab.c", "c", "a.b.c.d"
    assert [best_match(x, patterns) for x in names] == ["a.b.c", "*.b.c", "*.c", "*.c", None, None]


def test_a_sandbox_without_such_rules_has_no_gateway():
    for network in NetworkSettings(), CLOSED.replace(allow_out=("192.0.2.1",), dns_servers=()):
        assert not policy_of(network).needs_gateway
        assert (policy_of(network).firewall.diversion, network.format_version) == (None, 1)
    # The firewall opens to name servers only with a domain.
    assert policy_of(CLOSED.replace(dns_servers=("192.0.2.1",))).firewall == Egress(
        (), (EVERYWHERE,)
    )


def test_a_sandboxs_own_name_servers_are_not_allowed_addresses():
    policy = policy_of(CLOSED.replace(allow_out=("a.test",), dns_servers=("192.0.2.1",)))
    assert policy.route(IPv4Address("192.0.2.1"), Opening("tls", "dns.test")) is None
    assert (policy.firewall.allow, policy.firewall.diversion.of_dns) == ((), True)


@pytest.mark.parametrize("is_closed", [False, True])
def test_addresses_are_judged_by_networks_that_nest_and_touch(is_closed):
    allow, deny = ("0/27", "4/30", "32/32", "200/29"), ("0/25", "8/29", "128/30", "255/32")
    allow, deny = (tuple(IPv4Network(f"192.0.2.{x}") for x in each) for each in (allow, deny))
    policy = Policy(allow, deny + (EVERYWHERE,) * is_closed, frozenset(["a.test"]))
    for address in map(IPv4Address("192.0.1.250").__add__, range(270)):
        is_allowed, is_denied = (any(address in x for x in each) for each in (allow, deny))
        assert policy.allows_address(address) == (is_allowed or not (is_denied or is_closed))
        assert policy.allows_address(address, "a.test") == (is_allowed or not is_denied)


def test_slots_keep_their_rules_from_one_list_of_domains_to_another():
    one, other = (policy_of(CLOSED.replace(allow_out=(x,))) for x in ("a.test", "*.b.test"))
    assert one.firewall == other.firewall


def test_what_an_older_node_would_ignore_is_of_a_newer_format():
    for change in (
        {"allow_out": ("a.test",)},
        {"rules": {"a.test": ()}},
        {"proxy": ProxySettings(address="a.test:1")},
        {"https_ports": (1,)},
        {"expose_localhost": False},
    ):
        assert CLOSED.replace(**change).format_version == 2


def test_no_list_of_the_operators_opens_the_slot_itself():
    def reaches(address, permitted=(), denied=()):
        return may_reach(
            IPv4Address(address), *([*map(IPv4Network, x)] for x in (permitted, denied))
        )

    assert [reaches(x) for x in ("203.0.113.1", "10.0.0.1", "168.63.129.16")] == [
        True,
        False,
        False,
    ]
    assert reaches("10.0.0.1", ["10.0.0.0/24"], ["10.0.0.0/8"])
    assert not reaches("10.0.0.1", ["10.0.0.0/8"], ["10.0.0.0/8"])
    for address in "0.0.0.0", "127.0.0.1", "169.254.0.1", "169.254.1.2", "240.0.0.1", "240.1.0.0":
        assert not reaches(address, [address])


async def test_a_flood_gets_its_allowance_and_no_more(autojump_clock):
    pacer, done = Pacer(), []

    async def flood():
        while True:
            await pacer.wait_for(Work.CONNECTION)
            done.append(trio.current_time())

    with trio.move_on_after(10):
        async with trio.open_nursery() as nursery:
            for _ in range(100):
                nursery.start_soon(flood)
    assert len(done) == pytest.approx((10 + BURST_SECONDS) / Work.CONNECTION.value, abs=2)


async def test_a_neighbour_waits_for_one_of_a_gateways_tasks_however_many_it_has(nursery):
    pacer, turns = Pacer(), []

    async def relay():
        while True:
            await pacer.take_turn()
            turns.append(None)

    for _ in range(500):
        nursery.start_soon(relay)
    for _ in range(100):
        await trio.lowlevel.checkpoint()
    assert 0 < len(turns) <= 100
