"""What an endpoint binds, what it sends unprompted, and what aenv assumes of iroh's bindings."""

import ast
import gc
import inspect
import os
import socket
import subprocess
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest
import trio
from iroh import iroh_ffi

from aenv.config import Address, Config
from aenv.errors import HostError
from aenv.p2p.transport import iroh_on_trio
from aenv.p2p.transport.endpoint import open_transport
from aenv.p2p.transport.iroh_seccomp import confined
from aenv.sandbox.block_server import BlockServer
from aenv.vm import linux
from aenv.vm.isolation.child_processes import open_launcher
from tests.p2p.peers import ANY_PORT, echoes, member

ETH_P_IP = 0x0800


def ip(script):
    subprocess.run(["ip", "-batch", "-"], input=script, text=True, check=True)


def udp_sockets():
    tables = (Path("/proc/thread-self/net", name) for name in ("udp", "udp6"))
    return {line.split()[1] for table in tables for line in table.read_text().splitlines()[1:]}


def test_the_private_names_of_iroh_are_as_expected():
    definitions = {
        getattr(node, "name", None): node for node in ast.parse(inspect.getsource(iroh_ffi)).body
    }
    assert [argument.arg for argument in definitions["_uniffi_rust_call_async"].args.args] == [
        *("rust_future", "ffi_poll", "ffi_complete", "ffi_free", "lift_func"),
        "error_ffi_converter",
    ]
    assert iroh_ffi._UNIFFI_RUST_FUTURE_POLL_READY == iroh_on_trio.POLL_READY
    iroh_on_trio.install()
    content = os.urandom(100_000)
    converter = iroh_ffi._UniffiFfiConverterBytes
    assert converter.lift(converter.lower(content)) == content


def test_the_garbage_collector_never_calls_into_rust(monkeypatch):
    """The collector can run in a callback from Rust, which holds the locks that freeing takes."""
    iroh_on_trio.install()
    cycle = [iroh_ffi.SecretKey.generate()]
    cycle.append(cycle)
    calls, call = [], iroh_ffi._uniffi_rust_call
    monkeypatch.setattr(iroh_ffi, "_uniffi_rust_call", lambda *args: calls.append(call(*args)))
    del cycle
    gc.collect()
    assert not calls
    iroh_on_trio.free_dropped()
    assert calls


async def test_cancelled_reads_lose_and_leak_nothing(store):
    async with member(store, "a") as a, member(store, "b"):
        stream = await a.mesh.open("b", "echo")
        for _ in range(200):
            with trio.move_on_after(0.0005):
                await stream.receive_some()
        assert len(iroh_on_trio.pending_polls) < 50
        await stream.send_all(b"still")
        assert await stream.receive_some() == b"still"


async def test_a_port_is_unbound_without_the_garbage_collector(store, request):
    request.addfinalizer(gc.enable)
    gc.disable()
    async with member(store, "a") as a, member(store, "b") as b:
        assert await echoes(b.mesh, "a")
        stream = await a.mesh.open("b", "echo")
    stream.abort()
    for node in a, b:
        with socket.socket(type=socket.SOCK_DGRAM) as again, trio.fail_after(5):
            while True:  # iroh's own threads may take a moment more.
                with suppress(OSError):
                    again.bind(node.transport.address)
                    break
                await trio.sleep(0.01)


async def test_no_wildcard_is_bound():
    before = udp_sockets()
    async with open_transport(ANY_PORT) as transport:
        assert transport.contact.address == f"127.0.0.1:{transport.address.port}"
        # A port mapper's socket may show for a moment, and can send nothing.
        await trio.sleep(0.2)
        hosts = [int(each.split(":")[0], 16) for each in udp_sockets() - before]
        assert hosts and all(hosts)


async def test_nodes_meet_over_ipv6(store):
    address = Address("::1", 0)
    async with member(store, "a", address=address) as a, member(store, "b", address=address):
        assert await echoes(a.mesh, "b")


@pytest.mark.parametrize(
    ("host", "message"),
    [("0.0.0.0", "wildcard"), ("::", "wildcard"), ("192.0.2.9", "an address of this host")],
)
async def test_an_address_that_peers_cannot_dial_is_refused(host, message):
    with pytest.raises(HostError, match=message):
        async with open_transport(Address(host, 7000)):
            pass


async def test_a_port_in_use_is_named():
    async with open_transport(ANY_PORT) as first:
        with pytest.raises(HostError, match=f"{first.address}.*choose another port"):
            async with open_transport(first.address):
                pass


@pytest.fixture
async def gateway_network():
    """A namespace whose default route leads to the test, and a tap on all IPv4 that leaves it."""
    with linux.inside("net"):
        gateway = linux.open_namespace("net")
    with linux.inside("net"):
        host = linux.open_namespace("net")
        script = f"""link set lo up
            link add out type veth peer name gateway netns /proc/{os.getpid()}/fd/{gateway}
            address add 192.0.2.2/24 dev out
            link set out up
            route add default via 192.0.2.1"""
        ip(script)
    with linux.inside("net", gateway):
        script = "address add 192.0.2.1/24 dev gateway\nlink set gateway up"
        ip(script)
        tap = trio.socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM, socket.htons(ETH_P_IP))
    with tap:
        yield host, tap
    os.close(host)
    os.close(gateway)


async def test_no_probe_reaches_the_gateway(gateway_network, start_remote_node):
    host, tap = gateway_network
    await start_remote_node("192.0.2.2", network=host)
    with trio.move_on_after(1.5):
        pytest.fail(f"the gateway got {await tap.recv(2048)}")

    # Without the filter it sees a UPnP search, so its silence meant something.
    await start_remote_node("192.0.2.2", 0, "--unfiltered", network=host)
    with trio.fail_after(3):
        assert b"M-SEARCH" in await tap.recv(2048)


async def test_the_filter_stops_both_kinds_of_probe_in_its_own_thread_only():
    with socket.socket(type=socket.SOCK_DGRAM) as gateway:
        gateway.bind(ANY_PORT)

        async def refused_calls():
            refused = []
            with socket.socket(type=socket.SOCK_DGRAM) as probe:
                for call in (
                    partial(probe.sendto, b"UPnP"),
                    partial(probe.sendmsg, [b"QUIC"], [], 0),
                    partial(probe.connect),
                ):
                    try:
                        call(gateway.getsockname())
                    except OSError:
                        refused.append(call.func.__name__)
            return refused

        assert await confined(refused_calls) == ["sendto", "connect"]
        assert await refused_calls() == []


@pytest.fixture
async def launcher():
    async with open_launcher() as launcher:
        yield launcher


def block_server(launcher, home, **settings):
    (home / "node-id").write_text("a")
    return BlockServer(launcher, Config(home=home, cluster="127.0.0.1:7000", **settings), 0o400)


async def test_a_block_server_keeps_its_contact_through_a_restart(launcher, tmp_path):
    blocks, children, spawn = block_server(launcher, tmp_path), [], launcher.spawn

    async def watched_spawn(*arguments, **options):
        children.append(await spawn(*arguments, **options))
        return children[-1]

    launcher.spawn = watched_spawn
    async with trio.open_nursery() as nursery:
        await nursery.start(blocks.run)
        first, contact = await blocks.client(), blocks.contact_fields
        await children[0].kill()
        await first.ended.wait()
        second = await blocks.client()
        assert blocks.contact_fields == contact and contact["frames_peer_id"]
        await second.hint_peers({"layer": ["b"]})
        assert (await second.statistics())["served_bytes"] == 0
        nursery.cancel_scope.cancel()


async def test_a_block_server_names_a_port_in_use(launcher, tmp_path):
    with socket.create_server(ANY_PORT) as other:
        taken = Address(*other.getsockname())
        with pytest.raises(HostError, match=f"TCP {taken}.*choose another port"):
            await block_server(launcher, tmp_path, frames_port=taken.port).run()
