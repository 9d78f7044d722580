"""A fault counts as fired only if it took effect. Nothing here runs a guest."""

import errno
import socket
import subprocess
import threading
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from aenv.errors import Conflict, Unavailable
from aenv.storage.stores.base import Stored
from tests.faults import cases
from tests.faults.client import Client, Unacknowledged
from tests.faults.injector import run_injector
from tests.faults.interceptors import SOCKET_VARIABLE, intercept, reporting_full_disk
from tests.faults.slow_faults import FAULTS
from tests.faults.volume_operations import OPERATIONS


@pytest.fixture
def harness(tmp_path_factory, monkeypatch):
    """A stand-in for the real harness, with no node."""
    path = tmp_path_factory.mktemp("firing") / "steps"
    monkeypatch.setenv(SOCKET_VARIABLE, str(path))
    return Mock(socket=path)


def no_space():
    error = Unavailable("the store failed")
    error.__cause__ = OSError(errno.ENOSPC, "no space")
    return error


@pytest.mark.parametrize(
    ("name", "reply", "seen", "fired"),
    [
        ("truncated-read", b"abcd", b"ab", True),
        ("truncated-read", Stored(b"abcd", "1"), Stored(b"ab", "1"), True),
        ("truncated-read", None, None, False),
        ("flipped-read", b"abcd", b"abbd", True),
        ("flipped-read", Stored(b"", "1"), Stored(b"", "1"), False),
        ("failing-store", b"abcd", Unavailable, True),
        ("lost-reply", None, Unavailable, True),
        ("lost-reply", Conflict("never written"), Conflict, False),
        ("full-store", no_space(), Unavailable, True),
        ("full-store", Unavailable("for another reason"), Unavailable, False),
        ("full-store", None, None, False),
    ],
)
async def test_a_store_fault_fires_only_if_it_changes_the_reply(harness, name, reply, seen, fired):
    class Store:
        async def call(self):
            if isinstance(reply, Exception):
                raise reply
            return reply

    intercept(Store, "call", "store")
    fault = FAULTS[name](harness, None, "")
    if name == "full-store":
        fault.inject = lambda: None  # The reply stands in for a full disk.
    with run_injector(harness.socket, "store.call.1", fault) as injector:
        try:
            result = await Store().call()
        except (Unavailable, Conflict) as error:
            result = type(error)
    assert (injector.reached_target, result, fault.fired) == (True, seen, fired)
    assert not FAULTS[name](harness, None, "").fired


def test_a_full_cache_fires_even_if_the_error_is_swallowed(harness, tmp_path):
    fault, write = FAULTS["full-cache"](harness, None, ""), reporting_full_disk()(Path.write_bytes)
    write(tmp_path / "frame", b"frame")
    assert not fault.fired
    with pytest.raises(OSError):
        write(Path("/dev/full"), b"frame")
    assert fault.fired


def test_a_kill_fires_only_if_there_was_a_process_to_kill(harness):
    harness.node.vmms.return_value, harness.node.occupants.return_value = set(), {}
    fault = FAULTS["kill-new-vmm"](harness, None, "")
    fault.inject()
    assert not fault.fired
    with subprocess.Popen(["sleep", "60"]) as process:
        harness.node.occupants.return_value = {process.pid: None}
        fault.inject()
    assert (fault.fired, process.returncode) == (True, -9)


@pytest.mark.parametrize("before_the_reply", [True, False])
def test_a_hang_up_fires_only_before_the_reply(harness, before_the_reply):
    def serve():
        with listener.accept()[0] as connection:
            connection.recv(1024)
            if before_the_reply:
                fault.inject()
            else:
                connection.sendall(b"HTTP/1.1 204 No Content\r\n\r\n")
            while connection.recv(1024):
                pass

    with socket.create_server(("127.0.0.1", 0)) as listener:
        client = Client(SimpleNamespace(port=listener.getsockname()[1], key="key"))
        fault = FAULTS["hang-up-during"](harness, client, "")
        (server := threading.Thread(target=serve)).start()
        if before_the_reply:
            with pytest.raises(Unacknowledged):
                client.post("/gc")
        else:
            client.post("/gc")
            fault.inject()
        server.join()
    assert fault.fired == before_the_reply


def test_a_case_whose_step_is_not_reached_is_still_checked(harness, monkeypatch):
    operation = Mock(states={"paused"}, started=[], possible_contents=set())
    monkeypatch.setitem(OPERATIONS, "pause", lambda _: operation)
    harness.node.process.poll.return_value = None
    harness.node.api.get().raise_for_status().json.return_value = {"state": "paused"}
    harness.running.return_value, harness.node.occupants.return_value = [], {}
    case = "pause", "kill-node", "vmm.stop.1"
    assert cases.run_case(harness, *case) == (*case, cases.MISSED, "the step was not reached", [])
    harness.require_no_leaks.side_effect = AssertionError("leaked")
    with pytest.raises(AssertionError, match="leaked"):
        cases.run_case(harness, *case)
