"""A failure of an endpoint, a connection or an exchange does not end the node."""

import os
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path

import iroh
import pytest
import trio

from aenv.p2p import mesh
from aenv.p2p.mesh import Unreachable
from aenv.p2p.transport import connection, endpoint
from tests.p2p.peers import echoes, member


def copy_sockets(copies):
    """Duplicate every socket, as a child process has them between fork and exec."""
    for path in list(Path("/proc/self/fd").iterdir()):
        with suppress(FileNotFoundError):
            if str(path.readlink()).startswith("socket:"):
                copies.callback(os.close, os.dup(int(path.name)))


def change_address(how):
    subprocess.run(["ip", "address", how, "192.0.2.77/32", "dev", "lo"], check=True)


async def logged(caplog, words):
    with trio.fail_after(10):
        while words not in caplog.text:  # noqa: ASYNC110
            await trio.sleep(0.01)


def panic(*_):
    raise iroh.InternalError("a poisoned lock")


async def test_the_hosts_links_may_change_while_a_child_starts(store, caplog):
    async with member(store, "a") as a, member(store, "b"):
        stream = await a.mesh.open("b", "echo")
        with ExitStack() as exits:
            copy_sockets(exits)
            change_address("add")
            exits.callback(change_address, "delete")
            await trio.sleep(1)  # iroh would act after 0.25 s.
            with trio.fail_after(5):
                await stream.send_all(b"still")
                assert await stream.receive_some() == b"still"
    assert "is lost" not in caplog.text


async def test_an_endpoint_that_iroh_gives_up_is_bound_again(store, caplog, monkeypatch):
    monkeypatch.setattr(endpoint, "REBIND_RETRY_DELAY", 0.05)
    async with member(store, "a") as a:
        with ExitStack() as exits:
            copy_sockets(exits)
            await a.transport.endpoint.close()
            await logged(caplog, "cannot bind")
            with pytest.raises(trio.BrokenResourceError, match="lost its UDP port"):
                await a.transport.connect(a.transport.contact)
        async with member(store, "b") as b:
            assert await echoes(b.mesh, "a")
            assert await echoes(a.mesh, "b")


async def test_a_panic_in_a_connection_ends_only_that(store, caplog, monkeypatch):
    monkeypatch.setattr(connection, "CHECK_INTERVAL", 0.05)
    async with member(store, "a") as a, member(store, "b"):
        stream = await a.mesh.open("b", "echo")
        with monkeypatch.context() as patch:
            patch.setattr(iroh.Connection, "stats", panic)
            patch.setattr(iroh.Connection, "close", panic)
            await logged(caplog, "the connection to node b failed")
            await logged(caplog, "a connection from a peer failed")
        stream.abort()
        assert await echoes(a.mesh, "b")
    assert "a poisoned lock" in caplog.text


async def test_a_panic_in_a_stream_breaks_it(store, caplog, monkeypatch):
    async with member(store, "a") as a, member(store, "b"):
        assert await echoes(a.mesh, "b")
        with monkeypatch.context() as patch, pytest.raises(Unreachable, match="iroh failed"):
            patch.setattr(iroh.Connection, "open_bi", panic)
            await a.mesh.open("b", "echo")
        assert await echoes(a.mesh, "b")
    assert "Traceback" in caplog.text


async def test_a_fault_in_an_exchange_ends_only_that(store, caplog, monkeypatch):
    monkeypatch.setattr(mesh.Gossip, "conclude", lambda *_: 1 / 0)
    async with member(store, "a"), member(store, "b") as b:
        assert await echoes(b.mesh, "a")
    assert "ZeroDivisionError" in caplog.text
