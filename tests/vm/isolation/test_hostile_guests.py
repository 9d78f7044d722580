"""A guest that misbehaves harms only itself. Its neighbour goes on, and it can be killed."""

import time
from pathlib import Path

import pytest
from e2b import SandboxException

from aenv.bench.procfs import status_mib
from aenv.vm.network.rules import CONNECTIONS_PER_SECOND, MAX_CONNECTIONS
from tests.api import fake_network
from tests.api.fake_network import PORT, PUBLIC
from tests.support.harness import eventually, is_alive, run

pytestmark = pytest.mark.vm

# Root can take the agent's listening socket, and so stand in for it.
IMPOSTOR = """
import ctypes, os, socket, threading
libc, agent = ctypes.CDLL(None), os.pidfd_open(1)
copies = filter((0).__le__, (libc.syscall(438, agent, fd, 0) for fd in range(32)))
sockets = [socket.socket(fileno=x) for x in copies if "socket" in os.readlink(f"/proc/self/fd/{x}")]
(listener,) = (x for x in sockets if x.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN))
for task in os.listdir("/proc/1/task"):
    libc.ptrace(16, int(task), 0, 0)
os.system("echo stopped > /dev/console")

def babble(connection):
    while True:
        connection.sendall(os.urandom(4096))

while True:
    threading.Thread(target=babble, args=[listener.accept()[0]]).start()
"""
FLOOD = f"""
import socket
flood = socket.socket(type=socket.SOCK_DGRAM)
for port in range(10000, 30000):
    try:
        flood.sendto(b"x" * 1000, ("{PUBLIC}", port))
    except OSError:
        pass
"""


@pytest.fixture(scope="module")
def neighbour(node):
    with fake_network.other_hosts():
        yield (sandbox := node.create())
        sandbox.kill()


def is_contained(node, sandbox, neighbour):
    vmm = node.vmm_of(sandbox)
    assert run(neighbour, "echo kept > file; sync; cat file") == "kept"
    assert run(neighbour, f"exec 3<>/dev/udp/{PUBLIC}/{PORT}; echo hi >&3; head -1 <&3") == "hi"
    assert sandbox.kill()
    last = node.api.get(f"/v2/sandboxes/{sandbox.sandbox_id}/logs").json()["logs"][-1]
    return last["message"] == "ended: killed" and not is_alive(vmm)


def cpu_seconds(pid):
    return (
        sum(map(int, Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13])) / 100
    )


@pytest.mark.parametrize(
    "command",
    [
        "bomb() { bomb | bomb & }; bomb; while :; do :; done",
        "while :; do tail /dev/zero; done",
        "yes 'Kernel panic? No.' > /dev/ttyS0",
    ],
    ids=["fork bomb", "memory hog", "console flood"],
)
def test_a_guest_that_takes_all_it_can(node, sandbox, neighbour, command):
    vmm, before = node.vmm_of(sandbox), status_mib(node.pid, "RssAnon")
    sandbox.commands.run(f"sleep 0.3; {command}", user="root", background=True, timeout=0)
    start = cpu_seconds(vmm)
    eventually(lambda: cpu_seconds(vmm) > start + 2)
    assert status_mib(node.pid, "RssAnon") < before + 16
    assert is_contained(node, sandbox, neighbour)


def test_a_full_disk(node, sandbox, neighbour):
    fill = "fallocate -l 1T /a; cat /dev/zero > /b; df --output=avail / | tail -1"
    assert run(sandbox, fill, user="root") == "0"
    assert sandbox.pause()
    assert run(sandbox.connect(), "rm /a && echo room", user="root") == "room"
    assert is_contained(node, sandbox, neighbour)


def test_an_agent_that_is_stopped_and_replaced_by_garbage(node, sandbox, neighbour):
    sandbox.files.write("/tmp/impostor.py", IMPOSTOR)
    sandbox.commands.run("python3 /tmp/impostor.py", user="root", background=True, timeout=0)

    def receives_garbage():
        try:
            sandbox.files.exists("/", request_timeout=2)
        except SandboxException as error:
            return "protocol" in str(error)
        except Exception as error:  # It was waiting for the agent when that was stopped.
            assert "Timeout" in type(error).__name__
        return False

    eventually(receives_garbage, "the impostor to answer")
    assert is_contained(node, sandbox, neighbour)


def test_a_flood_cannot_fill_the_hosts_table_of_connections(node, sandbox, neighbour):
    tracked = Path("/proc/sys/net/netfilter/nf_conntrack_count")
    before = int(tracked.read_text())
    sandbox.files.write("/tmp/flood.py", FLOOD)
    start = time.monotonic()
    run(sandbox, "python3 /tmp/flood.py")
    # Those that nobody answers are forgotten after 30 s, and others may then take their place.
    renewed = CONNECTIONS_PER_SECOND * max(0, time.monotonic() - start - 30)
    assert 1000 < int(tracked.read_text()) - before <= MAX_CONNECTIONS + renewed + 1
    sandbox.commands.run("while :; do python3 /tmp/flood.py; done", background=True, timeout=0)
    assert is_contained(node, sandbox, neighbour)


def test_an_unprivileged_user_cannot_reach_the_agent(sandbox):
    attempts = [
        *(f": <>/dev/tcp/{host}/49983" for host in ("127.0.0.1", "169.254.0.2", "169.254.1.2")),
        *(f"cat /proc/1/{name}" for name in ("environ", "mem", "fd/3", "root/etc/shadow")),
        "nsenter --net=/proc/1/ns/net true",
        "kill -0 1",
        "ln /etc/shadow /tmp/mine",
    ]
    tries = "; ".join(f"({each}) 2>/dev/null && echo '{each}'" for each in attempts)
    assert run(sandbox, f"{tries}; ls /proc/self/fd | wc -l", user="nobody") == "4"


def test_a_users_link_gives_a_write_no_more_rights_than_the_user_has(sandbox):
    run(sandbox, "ln -s /etc/passwd file; ln -s /etc folder; mkdir own; ln -s own fine")
    run(sandbox, "ln -s /home/user/folder /by-root; ln -s /opt /trusted", user="root")
    run(sandbox, "ln -s /etc/passwd /home/user/roots", user="root")
    run(sandbox, "mv roots moved")
    state = "stat -c '%n %U %s' /etc/* | sha1sum"
    before, files = run(sandbox, state), sandbox.files
    files.write("plain", "x")
    for attempt in [
        lambda: files.write("file", "x"),
        lambda: files.write("moved", "x"),
        lambda: files.write("folder/ld.so.preload", "x"),
        lambda: files.write("/by-root/ld.so.preload", "x"),
        lambda: files.make_dir("folder/new"),
        lambda: files.rename("plain", "folder/ld.so.preload"),
        lambda: files.remove("folder/passwd"),
    ]:
        with pytest.raises(SandboxException, match=r"(?i)permission denied"):
            attempt()
    assert run(sandbox, state) == before
    for path in "fine/a/b", "/trusted/a/b", "/etc/a/b":
        files.write(path, "written")
    assert run(sandbox, "cat own/a/b /opt/a/b /etc/a/b") == "written" * 3
