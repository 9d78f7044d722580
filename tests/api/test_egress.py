"""What guests can reach. Every address here belongs to a host that these tests made."""

import re
import signal
import subprocess
import time
from contextlib import contextmanager

import pytest
from e2b import ALL_TRAFFIC, CommandExitException, Sandbox, SandboxException

from aenv.vm.network.rules import MAX_DNS_QUERIES_PER_SECOND
from tests.api import fake_network
from tests.api.fake_network import HOST, OTHER_PUBLIC, PERMITTED, PORT, PRIVATE, PUBLIC
from tests.support.harness import WAIT_TIMEOUT, eventually, run

pytestmark = pytest.mark.vm

BOTH = {PUBLIC, OTHER_PUBLIC}
DENIED = ["203.0.113.30", "10.8.0.9"]
NAME_SERVER = "169.254.0.1"
# Asks for flood.test so many times, and prints the code of the first answer.
ASK = f"""python3 -S -c '
import socket, sys
asker = socket.socket(type=socket.SOCK_DGRAM)
question = bytes.fromhex("0001 0100 0001 000000000000") + b"\\5flood\\4test\\0\\0\\1\\0\\1"
for _ in range(int(sys.argv[1])):
    asker.sendto(question, ("{NAME_SERVER}", 53))
print(asker.recv(512)[3] & 15)'"""


@pytest.fixture(scope="module")
def node(name_server, start_module_node):
    with fake_network.other_hosts(*DENIED):
        yield start_module_node(guests_may_reach=["10.8.0.0/24"], guests_may_not_reach=DENIED)


@pytest.fixture(scope="module")
def guest(node):
    return node.create()


def reachable(sandbox, *addresses, port=PORT):
    """Try to connect. A block must reject: a dropped packet would make this time out."""
    probe = f"(: <>/dev/tcp/$each/{port}) 2>/dev/null && echo $each"
    return set(
        run(sandbox, f"for each in {' '.join(addresses or BOTH)}; do {probe}; done; :").split()
    )


def greeting(sandbox):
    return run(sandbox, f"exec 3<>/dev/tcp/{PUBLIC}/{PORT}; echo >&3; head -1 <&3").split()


def resolve(sandbox, name="far.test", options=""):
    found = run(sandbox, f"RES_OPTIONS='{options}' getent hosts {name} || true")
    return found.split()[0] if found else None


def host_says(command):
    return subprocess.run(command, shell=True, check=True, capture_output=True, text=True).stdout


@contextmanager
def counting_pings():
    """Only pings, since connections of earlier tests still send a packet now and then."""
    chain = "type filter hook prerouting priority raw; icmp type echo-request counter;"
    host_says(f"nft 'table ip pings {{ chain count {{ {chain} }}; }}'")
    try:
        yield lambda: int(re.search(r"packets (\d+)", host_says("nft list table ip pings"))[1])
    finally:
        host_says("nft delete table ip pings")


def test_guests_go_out_under_the_hosts_address(guest):
    address, segment = greeting(guest)
    assert address == HOST
    assert int(segment) <= fake_network.MTU - 40
    udp = f"exec 3<>/dev/udp/{PUBLIC}/{PORT}; echo hello >&3; head -1 <&3"
    assert run(guest, udp) == "hello"
    assert "1 received" in run(guest, f"ping -c 1 -W {WAIT_TIMEOUT} {PUBLIC}")


def test_names_resolve_through_the_hosts_loopback_resolver(guest):
    assert resolve(guest) == PUBLIC
    assert resolve(guest, options="use-vc") == PUBLIC
    assert resolve(guest, "missing.test") is None


def test_a_look_up_fails_by_itself_when_no_resolver_answers(guest):
    settings = fake_network.RESOLV_CONF.read_text()  # The fixture's own file, mounted there.
    fake_network.RESOLV_CONF.write_text("nameserver 127.0.0.52\n")
    try:
        assert run(guest, f"{ASK} 1") == "2"  # SERVFAIL
    finally:
        fake_network.RESOLV_CONF.write_text(settings)
    assert run(guest, f"{ASK} 1") == "3"  # NXDOMAIN


def test_a_flood_of_look_ups_is_rate_limited(guest, sandbox, name_server):
    name_server.asked.clear()
    start = time.monotonic()
    run(sandbox, f"{ASK} 5000")
    assert resolve(guest) == PUBLIC
    ration = MAX_DNS_QUERIES_PER_SECOND * (1 + time.monotonic() - start)
    assert 0 < name_server.asked.count("flood.test") <= ration


def test_the_operators_lists_bind_whatever_a_sandbox_allows(node, guest, tidy):
    for address in (*PRIVATE, *DENIED):
        assert host_says(f"bash -c ': <>/dev/tcp/{address}/{PORT}' && echo open") == "open\n"
    assert reachable(guest, PERMITTED, *PRIVATE, *DENIED) == {PERMITTED}
    eager = node.create(network={"allow_out": [*PRIVATE, *DENIED], "deny_out": [PERMITTED]})
    assert reachable(eager, PERMITTED, *PRIVATE, *DENIED) == set()


def test_the_host_is_out_of_reach_at_each_of_its_addresses(guest):
    listed = host_says("ip -4 -oneline address show scope global").splitlines()
    addresses = [line.split()[3].split("/")[0] for line in listed]
    assert HOST in addresses
    with fake_network.greeter("0.0.0.0"):
        assert reachable(guest, NAME_SERVER, *addresses) == set()


def test_a_sandbox_takes_no_room_in_the_hosts_neighbour_table(node, guest):
    assert reachable(guest) == BOTH
    slot = f"/proc/{node.vmm_of(guest)}/ns/net"
    entries = host_says(f"nsenter --net={slot} ip -4 neighbour show").splitlines()
    assert [entry.split()[-1] for entry in entries] == ["PERMANENT"] * 3


def test_sandboxes_cannot_reach_each_other(node, guest, sandbox):
    run(sandbox, "/.aenv/bin/httpd -p 8000")
    assert reachable(sandbox, "127.0.0.1", port=8000)
    uplinks = [
        host_says(f"nsenter --net=/proc/{pid}/ns/net ip -4 -brief address show uplink").split()[2]
        for pid in node.vmms()
    ]
    assert len(uplinks) >= 2
    addresses = [each.split("/")[0] for each in uplinks]
    assert reachable(guest, "169.254.0.2", *addresses, port=8000) == set()
    # Nor the agent, whether another's or their own.
    assert reachable(guest, "169.254.1.2", *addresses, port=49983) == set()


@pytest.mark.parametrize("spelling", ["allow_internet_access", "allowInternetAccess"])
def test_either_spelling_blocks_the_internet(node, name_server, tidy, spelling):
    created = node.api.post("/v2/sandboxes", json={"templateID": "base", spelling: False}).json()
    sandbox = Sandbox.connect(created["sandboxID"], **node.sdk)
    assert sandbox.get_info().allow_internet_access is False
    assert reachable(sandbox, PUBLIC, PERMITTED) == set()
    assert resolve(sandbox, "secret.test") is None
    assert "secret.test" not in name_server.asked


def test_rules_change_live(create):
    sandbox = create(allow_internet_access=False, network={"allow_out": [PUBLIC]})
    assert reachable(sandbox) == {PUBLIC}
    for network, expected in [
        ({"deny_out": [PUBLIC, "2001:db8::/32"]}, {OTHER_PUBLIC}),
        ({"deny_out": ["203.0.113.99/24"], "allow_out": ["203.0.113.8/29"]}, {PUBLIC}),
        ({"allow_out": [PUBLIC]}, BOTH),
        ({"allow_internet_access": False}, set()),
        ({}, BOTH),
    ]:
        sandbox.update_network(network)
        assert reachable(sandbox) == expected, network
        shown = sandbox.get_info().network
        assert all(shown.get(key) == network.get(key) for key in ("allow_out", "deny_out"))


def test_look_ups_can_be_allowed_by_themselves(sandbox):
    sandbox.update_network({"deny_out": [ALL_TRAFFIC], "allow_out": [PUBLIC]})
    assert resolve(sandbox) is None
    sandbox.update_network({"deny_out": [ALL_TRAFFIC], "allow_out": [NAME_SERVER]})
    assert (resolve(sandbox), reachable(sandbox)) == (PUBLIC, set())


def test_a_change_cuts_the_open_connections_that_it_denies_and_no_others(sandbox):
    talk = f"exec 3<>/dev/tcp/{PUBLIC}/{PORT}; while echo >&3 && read -u 3; do echo ok; read; done"
    talker = sandbox.commands.run(
        f"{talk}; exit 7", background=True, stdin=True, timeout=WAIT_TIMEOUT
    )
    output = (text.strip() for text, _, _ in talker if text and text.strip())
    assert next(output) == "ok"
    sandbox.update_network({"deny_out": [OTHER_PUBLIC]})
    talker.send_stdin("\n")
    assert next(output) == "ok"
    sandbox.update_network({"deny_out": [PUBLIC]})
    talker.send_stdin("\n")
    assert list(output) == []
    with pytest.raises(CommandExitException, match="code 7"):
        talker.wait()


def test_rules_hold_across_pause_fork_and_rollback(node, tidy):
    sandbox = node.create(network={"deny_out": [PUBLIC]})
    (child,) = sandbox.fork()
    assert reachable(child) == {OTHER_PUBLIC}
    child.pause()
    child.update_network({"deny_out": [OTHER_PUBLIC]})
    assert reachable(child.connect()) == {PUBLIC}
    sandbox.pause()
    assert reachable(sandbox.connect()) == {OTHER_PUBLIC}
    node.api.post(f"/sandboxes/{sandbox.sandbox_id}/rollback").raise_for_status()
    assert reachable(sandbox) == {OTHER_PUBLIC}


def test_root_cannot_bypass_the_rules_with_another_address(node, tidy):
    sandbox = node.create(network={"deny_out": [PUBLIC]})
    run(sandbox, "ip address add 10.7.7.7/32 dev eth0", user="root")
    ping = f"ping -c 1 -W 1 -I 10.7.7.7 {PUBLIC} || true"
    with counting_pings() as reached_the_host:
        assert "1 packets transmitted, 0 received" in run(sandbox, ping, user="root")
        assert reached_the_host() == 0
        run(sandbox, f"ping -c 1 -W {WAIT_TIMEOUT} {OTHER_PUBLIC}")
        assert reached_the_host() == 1


def test_bad_rules_change_nothing(guest):
    for entry in ("", "999.1.1.1", f"{PUBLIC}/33", f"{PUBLIC} }} accept;", "far.test"):
        with pytest.raises(SandboxException, match=r"400.*denyOut"):
            guest.update_network({"deny_out": [PUBLIC, entry]})
    assert reachable(guest) == BOTH


def test_the_longest_lists_are_taken(sandbox):
    many = [f"10.{200 + n // 128}.{n % 128 * 2}.0/24" for n in range(4095)]
    sandbox.update_network({"deny_out": [*many, PUBLIC], "allow_out": many})
    assert reachable(sandbox) == {OTHER_PUBLIC}


def test_flushing_the_hosts_firewall_opens_nothing(guest):
    host_says("nft flush ruleset")
    assert reachable(guest, PUBLIC, *PRIVATE) == {PUBLIC}


def test_a_node_beside_dockers_forward_policy_adds_only_a_link_and_a_table(start_node):
    def traces():
        return set(host_says("ls /proc/sys/net/ipv4/conf; nft list tables").splitlines())

    chain = "ip filter FORWARD"
    host_says(
        f"nft 'add table ip filter; add chain {chain} "
        "{ type filter hook forward priority filter; policy drop; }'"
    )
    try:
        before = traces()
        other = start_node()
        assert f"`{chain}` drops" in other.log
        for way in ("iifname", "oifname"):
            host_says(f"""nft 'insert rule {chain} {way} "aenv*" accept'""")
        assert reachable(other.create(), PUBLIC, *PRIVATE) == {PUBLIC}

        link, table = sorted(traces() - before)
        assert table == f"table inet {link}"
        other.stop(signal.SIGKILL)
        eventually(lambda: traces() == before, "the kernel to remove them")
    finally:
        host_says("nft delete table ip filter")
