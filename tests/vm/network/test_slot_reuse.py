"""A slot serves one guest after another. These play the guests on its tap, and look for traces."""

import os
import select
import socket
import struct
import subprocess
from contextlib import asynccontextmanager
from ipaddress import IPv4Network

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from aenv.vm import linux
from aenv.vm.isolation.child_processes import open_launcher
from aenv.vm.network import slots
from aenv.vm.network.hub import open_hub
from aenv.vm.network.nics import WORKLOAD
from aenv.vm.network.rules import EVERYWHERE, MAX_DNS_QUERIES_PER_SECOND, Egress
from aenv.vm.network.slots import SlotPool
from tests.api import fake_network
from tests.api.fake_network import HOST
from tests.support.harness import eventually

VIRTIO_HEADER = bytes(10)
GUEST_PORT = 40_000


@pytest.fixture
def server():
    """A UDP server on the host, which guests may reach."""
    with fake_network.other_hosts(), socket.socket(type=socket.SOCK_DGRAM) as server:
        server.bind((HOST, 0))
        server.settimeout(30)
        yield server


class Pool:
    def __init__(self, hub, rate):
        self.hub, self.slots = hub.namespace, SlotPool(hub, 1, rate)

    @asynccontextmanager
    async def take(self):
        """Take the slot that was given back last, and afterwards wait for its wipe."""
        async with self.slots.take() as slot:
            slot.inode = os.fstat(slot.namespace).st_ino
            slot.held = os.dup(slot.namespace)  # So that no new namespace gets its inode.
            yield slot
        while self.slots._nursery.child_tasks:  # noqa: ASYNC110, SLF001
            await trio.sleep(0.01)


@asynccontextmanager
async def open_pool(rate=None):
    async with (
        open_launcher() as launcher,
        open_hub(launcher, [IPv4Network(HOST)], []) as hub,
        trio.open_nursery() as nursery,
    ):
        pool = Pool(hub, rate)
        await nursery.start(pool.slots.refill_forever)
        yield pool
        nursery.cancel_scope.cancel()


@pytest.fixture(autouse=True)
def no_refill(monkeypatch):
    monkeypatch.setattr(slots, "REFILL_DELAY", 3600)


def frame(kind, payload):
    macs = (WORKLOAD.host_mac + WORKLOAD.guest_mac).replace(":", "")
    return VIRTIO_HEADER + bytes.fromhex(macs) + kind.to_bytes(2) + payload


def send_udp(slot, address, payload, fragment=0):
    datagram = struct.pack("!HHHH", GUEST_PORT, address[1], 8 + len(payload), 0) + payload
    ends = socket.inet_aton(WORKLOAD.guest_address) + socket.inet_aton(address[0])
    start = struct.pack("!BxHHHBB", 0x45, 20 + len(datagram), 1, fragment, 64, socket.IPPROTO_UDP)
    checksum = -sum(struct.unpack("!9H", start + ends)) % 0xFFFF
    os.write(slot.open_taps()[0], frame(0x800, start + checksum.to_bytes(2) + ends + datagram))


def receive(slot):
    tap = slot.open_taps()[0]
    assert select.select([tap], [], [], 30)[0]
    return os.read(tap, 2000)


def look(namespace, command):
    with linux.inside("net", namespace):
        return subprocess.check_output(command, shell=True, text=True)


def plug_in(slot):
    """Open its taps. The kernel drops what is sent to one until a work queue has marked it up."""
    slot.open_taps()
    eventually(lambda: "state UP" in look(slot.namespace, f"ip link show {WORKLOAD.tap}"))


def connections(namespace):
    return int(look(namespace, "cat /proc/sys/net/netfilter/nf_conntrack_count"))


async def test_the_next_guest_gets_the_namespace_under_another_user_id():
    async with open_pool() as pool:
        async with pool.take() as first:
            first.open_taps()
        async with pool.take() as second:
            assert second.inode == first.inode and second.uid != first.uid
            assert look(second.namespace, "ip -details link").count(f"user {second.uid}") == 2
            with pytest.raises(OSError, match="Bad file descriptor"):
                first.new_socket()


@pytest.mark.parametrize("rate", [None, 1 << 20])
async def test_nothing_of_the_last_guests_traffic_remains_or_arrives(server, rate):
    async with open_pool(rate) as pool, pool.take() as neighbour:
        send_udp(neighbour, server.getsockname(), b"neighbour")
        _, of_neighbour = server.recvfrom(100)
        async with pool.slots.take() as first:
            inode, held = os.fstat(first.namespace).st_ino, os.dup(first.namespace)
            address = look(first.namespace, "ip -brief -4 address show uplink")
            plug_in(first)
            send_udp(first, server.getsockname(), b"first")
            _, of_first = server.recvfrom(100)
            server.sendto(b"unread secret", of_first)
            assert select.select(first.open_taps()[:1], [], [], 30)[0]
            assert (connections(first.namespace), connections(pool.hub)) == (1, 2)
        while pool.slots._nursery.child_tasks:  # noqa: ASYNC110, SLF001
            await trio.sleep(0.01)
        async with pool.take() as second:
            assert second.inode == inode and connections(held) == 0
            assert look(second.namespace, "ip -brief -4 address show uplink") != address
            plug_in(second)
            server.sendto(b"late secret", of_first)
            send_udp(second, server.getsockname(), b"second")
            _, of_second = server.recvfrom(100)
            assert of_second != of_first
            server.sendto(b"later secret", of_first)
            server.sendto(b"its own", of_second)
            assert receive(second).endswith(b"its own")
        server.sendto(b"still connected", of_neighbour)
        assert receive(neighbour).endswith(b"still connected")


async def test_an_address_comes_back_without_its_old_connections(server):
    async with open_pool() as pool:
        async with pool.take() as first:
            number = first._links.number  # noqa: SLF001
            send_udp(first, server.getsockname(), b"first")
            server.recv(100)
        assert connections(pool.hub) == 1
        async with pool.take() as second:
            pool.slots._numbers.appendleft(number)  # noqa: SLF001
            send_udp(second, server.getsockname(), b"second")
            server.recv(100)
            assert connections(pool.hub) == 2
        assert connections(pool.hub) == 1


async def test_the_last_guests_queries_do_not_count_against_the_next():
    def sent(slot):
        return int(look(slot.namespace, "grep uplink /proc/thread-self/net/dev").split()[10])

    def let_through(slot, count):
        before = sent(slot)
        for _ in range(count):
            send_udp(slot, (WORKLOAD.host_address, 53), bytes(12))
        return sent(slot) - before

    async with open_pool() as pool:
        async with pool.take() as first:
            assert let_through(first, 10 * MAX_DNS_QUERIES_PER_SECOND) < 2000
        async with pool.take() as second:
            assert (second.inode, let_through(second, 190)) == (first.inode, 190)


async def test_the_last_guests_rules_do_not_bind_the_next(server):
    async with open_pool() as pool:
        async with pool.take() as first:
            await first.set_egress(Egress(deny=(EVERYWHERE,)))
        async with pool.take() as second:
            await second.set_egress(Egress())
            send_udp(second, server.getsockname(), b"let through")
            assert (second.inode, server.recv(100)) == (first.inode, b"let through")


def leave_a_fragment(slot):
    send_udp(slot, (HOST, 9), bytes(16), fragment=0x2000)


def leave_a_socket(slot):
    lingering = slot.new_socket()
    lingering._sock.connect_ex((WORKLOAD.guest_address, 80))  # noqa: SLF001
    return lingering


def leave_a_neighbour(slot):
    look(slot.namespace, "ip neighbour add 169.254.0.3 lladdr 02:00:00:00:00:01 dev tap0 nud stale")


def show_to_a_hook(slot):
    slot.is_reusable = False


@pytest.mark.parametrize(
    "spoil", [leave_a_fragment, leave_a_socket, leave_a_neighbour, show_to_a_hook]
)
async def test_a_slot_that_cannot_be_wiped_is_not_used_again(spoil):
    async with open_pool() as pool:
        async with pool.take() as first:
            left = spoil(first)
        async with pool.take() as second:
            assert second.inode != first.inode
        if left:
            left.close()


async def test_a_pool_that_is_stopping_closes_what_comes_back():
    """It waits for a wipe, and a task that started as that ends would find no nursery."""
    async with (
        open_launcher() as launcher,
        open_hub(launcher, [], []) as hub,
        trio.open_nursery() as nursery,
    ):
        pool = SlotPool(hub, 1, None)
        await nursery.start(pool.refill_forever)
        with trio.CancelScope(shield=True):
            async with pool.take() as late, pool._limiter:  # noqa: SLF001
                async with pool.take():
                    pool._limiter.total_tokens = 1  # noqa: SLF001  So this one's wipe waits.
                nursery.cancel_scope.cancel()
                await wait_all_tasks_blocked()
    assert not late.is_reusable
