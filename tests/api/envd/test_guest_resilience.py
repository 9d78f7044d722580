"""Whatever root does to its own guest, commands go on working."""

from collections.abc import Callable

import pytest
from e2b import CommandExitException, RateLimitException, Sandbox

from tests.support.harness import eventually

pytestmark = pytest.mark.vm

Shell = Callable[..., str]

# The base image has no firewall tool. This sends netfilter what nft would for
# `add chain ip t c { type filter hook input priority 0; policy drop; }`.
DROP_ALL_INPUT = """
import socket, struct
def attribute(kind, value):
    return struct.pack("HH", 4 + len(value), kind) + value + bytes(-len(value) % 4)
def message(kind, flags, family, *attributes):
    body = struct.pack(">BBH", family, 0, 10) + b"".join(attributes)
    return struct.pack("IHHII", 16 + len(body), kind, 1 | flags, 0, 0) + body
hook = attribute(1, struct.pack(">I", 1)) + attribute(2, bytes(4))
chain = attribute(1, b"t\\0"), attribute(3, b"c\\0"), attribute(0x8004, hook)
netfilter = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, 12)
netfilter.send(
    message(16, 0, 0)
    + message(0xA00, 0x400, 2, attribute(1, b"t\\0"))
    + message(0xA03, 0x404, 2, *chain, attribute(5, bytes(4)), attribute(7, b"filter\\0"))
    + message(17, 0, 0)
)
assert netfilter.recv(4096)[16:20] == bytes(4)
probe = socket.socket()
probe.settimeout(1)
try:
    probe.connect(("127.0.0.1", 1))
except TimeoutError:
    print("dropped")
"""


def test_the_guest_looks_like_a_machine(sh: Shell) -> None:
    assert sh("ls /sys/class/net").split() == ["eth0", "lo"]
    assert sh("ip route").startswith("default via 169.254.0.1 dev eth0")
    assert "::1/128" in sh("ip -6 address")
    assert sh("ss -Hltn") == ""
    assert sh("hostname; hostname -i").split() == ["sandbox", "127.0.1.1"]
    assert sh("cat /run/e2b/.E2B_SANDBOX") == "true"
    types = sh("stat -f -c %T /proc /sys /sys/fs/cgroup /dev/pts /dev/shm")
    assert types.split() == ["proc", "sysfs", "cgroup2fs", "devpts", "tmpfs"]


def test_modules_load_on_demand(sh: Shell, folder: str) -> None:
    sh(
        f"set -e; cd {folder}; mkdir lower upper work merged; truncate -s 1M image;"
        "mount -t overlay -o lowerdir=lower,upperdir=upper,workdir=work overlay merged;"
        "ip link add bridge0 type bridge; ip link add veth0 type veth peer name veth1;"
        "ip link del bridge0; ip link del veth0; losetup -f image; : < /dev/fuse; : < /dev/net/tun",
        user="root",
    )
    loaded = set(sh("cat /proc/filesystems /proc/modules /proc/misc").split())
    assert loaded >= {"overlay", "bridge", "veth", "loop-control", "fuse", "tun"}


def test_orphans_are_reaped(sh: Shell) -> None:
    sh("for n in 1 2 3; do (true &); done")
    eventually(lambda: "Z" not in sh("ps -eo stat="))


def test_the_agent_sleeps_when_idle(sh: Shell) -> None:
    count = "cat /proc/1/task/*/status | awk '/^voluntary_ctxt/ { n += $2 } END { print n }'"
    wake_ups = f"sleep 0.5; before=$({count}); sleep 2; echo $(($({count}) - before))"
    # The node's samples wake it, and so does the timer of each earlier command.
    eventually(lambda: sh(wake_ups).split() == ["0"], "two seconds without a wake-up")


def test_killing_everything(shared: Sandbox, sh: Shell) -> None:
    sleeper = shared.commands.run("sleep 900", background=True)
    sh("for s in KILL STOP TERM SEGV PIPE; do kill -$s 1; done; kill -KILL -1", user="root")
    with pytest.raises(CommandExitException):
        sleeper.wait()
    assert sh("echo alive") == "alive"


def test_running_out_of_processes(shared: Sandbox, sh: Shell) -> None:
    """As in a fork bomb: calls that need no new process still work, so it can be ended."""
    sleeper = shared.commands.run("exec sleep 900", background=True, timeout=0)
    limit = shared.files.read("/proc/sys/kernel/threads-max")
    shared.files.write("/proc/sys/kernel/threads-max", "20")
    with pytest.raises(RateLimitException):
        sh("true")
    assert sleeper.kill()
    shared.files.write("/proc/sys/kernel/threads-max", limit)
    assert sh("echo alive") == "alive"


def test_running_out_of_memory(shared: Sandbox, sh: Shell) -> None:
    # Reserving most of the RAM first makes it quick.
    spare = "awk '/MemAvailable/ { print $2 - 40000 }' /proc/meminfo"
    sh(f"echo $(( $({spare}) / 2048 )) > /proc/sys/vm/nr_hugepages", user="root")
    with pytest.raises(CommandExitException, match="-1"):
        sh("exec tail /dev/zero", user="root")
    assert sh("echo 0 > /proc/sys/vm/nr_hugepages; echo alive", user="root") == "alive"


def test_a_broken_network(sandbox: Sandbox) -> None:
    sandbox.files.write("/tmp/drop.py", DROP_ALL_INPUT)
    assert sandbox.commands.run("python3 /tmp/drop.py", user="root").stdout == "dropped\n"
    sandbox.commands.run("ip address flush eth0; ip link set eth0 down", user="root")
    sandbox.pause()
    sandbox.connect()
    assert sandbox.commands.run("echo alive").stdout == "alive\n"


def test_a_guest_without_bash_or_accounts(sandbox: Sandbox) -> None:
    sandbox.commands.run("rm /bin/bash /etc/passwd /etc/group /etc/profile", user="root")
    assert sandbox.commands.run("echo $UID ${BASH_VERSION:+bash}", user="root").stdout == "0 bash\n"
    assert sandbox.files.get_info("/home/user", user="root").owner == "1000"
