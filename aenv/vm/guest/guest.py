"""One running guest, as the rest of the node sees it."""

import contextlib
import errno
import os
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass

import trio

from aenv.errors import NewerFormat, TooLarge
from aenv.tasks import beside
from aenv.vm.guest import tunnel
from aenv.vm.guest.accounts import Accounts
from aenv.vm.guest.files import DIRECTORY_MODE, Files, read_calls, write_calls
from aenv.vm.guest.freezes import frozen_by
from aenv.vm.guest.link import MAX_REPLY_SIZE, Disconnected, Link
from aenv.vm.guest.processes import Channel, Command, Output, Processes
from aenv.vm.guest.terminals import Terminals
from aenv.vm.guest.transfers import LargeBuffers
from aenv.vm.guest.trees import Trees
from aenv.vm.guest.trust import trust_authority
from aenv.vm.guest.usage import Usage, parse_usage
from aenv.vm.guest.volumes import Volumes
from aenv.vm.guest.watches import Watches
from aenv.vm.guest.wire import PROTOCOL_VERSION, Call, Reply, fields
from aenv.vm.network.nics import WORKLOAD

HOSTNAME = "sandbox"
IDENTITY_FOLDER = "/run/e2b"
MAX_RUN_OUTPUT = 8 << 20
MAX_KEPT_ACCOUNTS_SIZE = 12 << 10

_SEED_SIZE = 64
_MAX_HOSTS_SIZE = 1 << 20
_PROC_READ_SIZE = 4096
_BOOT_RETRY_DELAY = 0.01
_BOOT_CONNECT_TIMEOUT = 0.05
_BOOT_TIMEOUT_GROWTH = 0.02
_MS_NOSUID_NODEV_NOEXEC = 0b1110
_HOSTS_LINES = (
    b"127.0.0.1\tlocalhost",
    b"::1\tlocalhost ip6-localhost ip6-loopback",
    b"127.0.1.1\t" + HOSTNAME.encode(),
)
_SYSCTLS = {
    # The kernel scales this to RAM, and a small guest's share is too little for a node_modules.
    "fs/inotify/max_user_watches": b"524288",
    "fs/inotify/max_user_instances": b"2048",
    # As under systemd and Docker, which images count on for a ping without privileges.
    "net/ipv4/ping_group_range": b"0 2147483647",
}


@dataclass(frozen=True, slots=True)
class Completed:
    exit_code: int
    stdout: bytes
    stderr: bytes


class Guest:
    """The client of a guest's agent. It has no task."""

    def __init__(self, new_socket: Callable[[], trio.socket.SocketType]) -> None:
        self._link = Link(new_socket)
        buffers = LargeBuffers()
        self.files = Files(self._link, buffers)
        self.processes = Processes(self._link)
        self.terminals = Terminals(self.processes)
        self.trees = Trees(self.processes)
        self.volumes = Volumes(self._link, buffers)
        self.watches = Watches(self._link)
        # As `read_accounts` last found them, for a start that is conditional on their files.
        self.last_accounts: Accounts | None = None
        self._has_spawn_if = False

    async def wait_booted(self) -> None:
        """Wait until the agent answers. The caller sets the deadline."""
        start = trio.current_time()
        while True:
            # Until the guest's link is up a SYN is lost, and TCP would wait a second to resend it.
            # A guest that is slow to boot is slow to answer too, so each try waits a little longer.
            elapsed = trio.current_time() - start
            with trio.move_on_after(_BOOT_CONNECT_TIMEOUT + _BOOT_TIMEOUT_GROWTH * elapsed):
                try:
                    self._link.release(await self._link.acquire(reserved=True), reuse=True)
                    break
                except Disconnected:
                    await trio.sleep(_BOOT_RETRY_DELAY)
        (hello,) = await self._exchange(("hello",))
        _check_version(hello)

    async def prepare(self) -> None:
        """Set up a guest after a cold boot. A full or unusual root disk does not fail this."""
        _, hosts, _ = await self._link.exchange(
            *read_calls("/etc/hosts", _MAX_HOSTS_SIZE),
            limit=_MAX_HOSTS_SIZE + MAX_REPLY_SIZE,
            reserved=True,
        )
        await self._require(_clock_call(), _seed_call(), ("set_hostname", HOSTNAME))
        await self._exchange(
            ("mkdir", "/etc", DIRECTORY_MODE, 0, 0),
            *_replace_calls("/etc/hostname", f"{HOSTNAME}\n".encode()),
            *_replace_calls("/etc/resolv.conf", f"nameserver {WORKLOAD.host_address}\n".encode()),
            *_hosts_calls(hosts.content()),
            *_identity_mount_calls(),
            *(
                call
                for name, value in _SYSCTLS.items()
                for call in write_calls(f"/proc/sys/{name}", value)
            ),
        )

    async def reset(
        self, identity: Mapping[str, str], meanwhile: Callable[[], Awaitable[None]] | None = None
    ) -> None:
        """Give a restored guest its own identity, clock and random seed, in one round trip.

        It ends all earlier connections, so calls that need not wait for it go in `meanwhile`.
        """
        self._link.drop_idle()
        record = [
            call
            for key, value in identity.items()
            for call in write_calls(f"{IDENTITY_FOLDER}/.{key}", value.encode())
        ]
        async with self._link.connection(reserved=True) as connection:
            if meanwhile:  # Only a reply proves that the agent counts this connection as older.
                await connection.exchange(_clock_call())
            async with beside(meanwhile):
                hello, clock, seed, dropped, *recorded = await connection.exchange(
                    ("hello",), _clock_call(), _seed_call(), ("drop_older",), *record
                )
            _check_version(hello)
            self._has_spawn_if = _offers(hello, b"spawn_if")
            self.trees.has_cgroups = _offers(hello, b"signal_tree")
            for reply in (clock, seed, dropped):
                reply.status.check("cannot reset the guest")
            # The guest may have mounted over the folder, which is no reason to refuse it a resume.
            if any(reply.status.errno == errno.ENOENT for reply in recorded):
                await connection.exchange(*_identity_mount_calls(), *record)

    async def publish(self, name: str, value: str) -> None:
        """Replace one file of the identity that `reset` gave it."""
        await self._exchange(*write_calls(f"{IDENTITY_FOLDER}/.{name}", value.encode()))

    async def trust(self, authority: bytes, env: Mapping[str, str]) -> dict[str, str]:
        """Have its programs trust an authority. Returns the variables to add to `env` for that."""
        return await trust_authority(self._link, authority, env)

    async def set_clock(self) -> None:
        async with self._link.connection(reserved=True) as connection:
            (reply,) = await connection.exchange(_clock_call())
        reply.status.check("cannot set the guest's clock")

    async def read_accounts(self) -> Accounts:
        accounts = await self.files.accounts()
        is_small = sum(map(len, accounts.files.values())) <= MAX_KEPT_ACCOUNTS_SIZE
        self.last_accounts = accounts if is_small and self._has_spawn_if else None
        return accounts

    async def run(
        self,
        argv: Sequence[str],
        *,
        user: str = "root",
        env: Mapping[str, str] | None = None,
        cwd: str | None = None,
    ) -> Completed:
        """Run a command to completion, with the same calls as a command from an SDK."""
        accounts = await self.files.accounts(reserved=True)
        command = Command(argv, accounts.user(user), env or {}, cwd)
        stdout, stderr = bytearray(), bytearray()
        async with self.processes.start(command, reserved=True) as process:
            while isinstance(event := await process.next_event(), Output):
                (stderr if event.channel is Channel.STDERR else stdout).extend(event.data)
                if len(stdout) + len(stderr) > MAX_RUN_OUTPUT:
                    raise TooLarge(f"'{argv[0]}' printed over {MAX_RUN_OUTPUT} bytes")
        return Completed(event.code, bytes(stdout), bytes(stderr))

    async def sync(self) -> None:
        await self._require(("sync",))

    async def drop_page_cache(self) -> None:
        await self._require(("sync",), *write_calls("/proc/sys/vm/drop_caches", b"1"))

    def frozen(self, path: str = "/") -> contextlib.AbstractAsyncContextManager[None]:
        """Freeze a file system in a clean state. The agent thaws it if we disconnect."""
        return frozen_by(self._link, ("freeze", path), "the guest's disk")

    def commands_frozen(self) -> contextlib.AbstractAsyncContextManager[None]:
        """Stop all commands, as far as they can be. Only an agent that has volumes can."""
        return frozen_by(self._link, ("freeze_commands",), "the guest's commands")

    async def dial(self, port: int) -> trio.abc.HalfCloseableStream:
        """Connect to a port on the guest's loopback or its own address."""
        return await tunnel.dial(self._link, port)

    async def dial_listener(self, port: int, *, loopback: bool = True) -> tunnel.Tunnel:
        """Connect to a port on whichever of the guest's addresses has a server."""
        return await tunnel.dial_listener(self._link, port, loopback=loopback)

    async def usage(self) -> Usage:
        _, stat, _, _, meminfo, _, disk = await self._exchange(
            *read_calls("/proc/stat", _PROC_READ_SIZE),
            *read_calls("/proc/meminfo", _PROC_READ_SIZE),
            ("statfs", "/"),
        )
        return parse_usage(stat.content(), meminfo.content(), disk.only_item("the root disk"))

    def while_running(
        self, interrupt: Callable[[], None] | None = None
    ) -> contextlib.AbstractContextManager[None]:
        """End the body with `GuestGone` on `close`. `interrupt` ends what cannot be cancelled."""
        return self._link.while_open(interrupt)

    def close(self) -> None:
        """Disconnect. Every open and later call raises `GuestGone`."""
        self._link.close()

    async def _exchange(self, *calls: Call) -> list[Reply]:
        return await self._link.exchange(*calls, reserved=True)

    async def _require(self, *calls: Call) -> None:
        for call, reply in zip(calls, await self._exchange(*calls), strict=True):
            reply.status.check(f"the guest's {call[0]} failed")


def _check_version(hello: Reply) -> None:
    (version,) = fields(hello.only_item("hello")[:1], int)
    if version > PROTOCOL_VERSION:
        raise NewerFormat(
            f"the guest's agent speaks protocol {version} and this node only {PROTOCOL_VERSION}:"
            " upgrade aenv"
        )


def _offers(hello: Reply, call: bytes) -> bool:
    return any(type(names) is list and call in names for names in hello.only_item("hello")[1:2])


def _clock_call() -> Call:
    return "set_clock", time.time_ns()


def _seed_call() -> Call:
    return "seed", os.urandom(_SEED_SIZE)


def _replace_calls(path: str, content: bytes) -> list[Call]:
    """Replace a file, which in many images is a link to one that a container runtime supplies."""
    return [("remove", path), *write_calls(path, content)]


def _hosts_calls(present: bytes) -> list[Call]:
    """Add our lines to /etc/hosts. The guest's own stay, as after a pause without memory."""
    lines = [line.split() for line in present.splitlines()]
    missing = b"".join(line + b"\n" for line in _HOSTS_LINES if line.split() not in lines)
    if not missing or len(present) >= _MAX_HOSTS_SIZE:
        return []
    return _replace_calls("/etc/hosts", missing + present)


def _identity_mount_calls() -> list[Call]:
    """Mount the identity folder in RAM, so that a restore writes nothing to the disk."""
    return [
        ("mkdir", "/run", DIRECTORY_MODE, 0, 0),
        ("mkdir", IDENTITY_FOLDER, DIRECTORY_MODE, 0, 0),
        ("mount", "e2b", IDENTITY_FOLDER, "tmpfs", _MS_NOSUID_NODEV_NOEXEC, "size=1m,mode=755"),
    ]
