"""Child processes that cannot outlive the node.

They run in a PID namespace whose first process only waits for a pipe from the node to close.
However the node ends, that process does too, and the kernel then kills the rest. Their mounts and
files go the same way, since the node has a mount namespace of its own.
"""

import os
import re
import shutil
import signal
import subprocess
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import ExitStack, asynccontextmanager, contextmanager, nullcontext, suppress
from pathlib import Path

import trio

from aenv.config import KIB
from aenv.errors import HostError
from aenv.tasks import first_error
from aenv.vm import linux
from aenv.vm.isolation import spawning

# Each node mounts a tmpfs of its own here. The path is short because it holds Unix sockets.
RUN_FOLDER = Path("/run/aenv")
MAX_OUTPUT_SIZE = 64 * KIB
# The delay after each read, so that a guest that floods its console slows only itself.
OUTPUT_READ_INTERVAL = 0.02
KILL_TIMEOUT = 5.0

_STANDARD_ERROR = 2
_CAPABILITIES = {"SYS_ADMIN": 21, "NET_ADMIN": 12, "CHOWN": 0, "KILL": 5, "SETGID": 6, "SETUID": 7}
_CAPABILITIES |= {"SYS_CHROOT": 18, "SYS_PTRACE": 19, "MKNOD": 27}

# The namespace's PID 1. It removes the cgroups, which the kernel would keep, once they are empty.
_INIT_SCRIPT = """
    read -r never
    [ $$ = 1 ] && kill -KILL -1
    for cgroup; do
        tries=300
        while [ -d "$cgroup" ] && [ $((tries -= 1)) != 0 ]; do
            find "$cgroup" -depth -type d -delete || sleep 0.1
        done
    done
"""


def enter_private_mounts() -> None:
    """Give this process a mount namespace of its own. Call it before any thread starts."""
    status = Path("/proc/self/status").read_text()
    held = int(status.partition("CapEff:")[2].split()[0], 16)
    if missing := [name for name, bit in _CAPABILITIES.items() if not held >> bit & 1]:
        raise HostError(
            f"a node must be root, and this process lacks CAP_{missing[0]}; run it with `sudo`, "
            "or in a container with `--privileged`"
        )
    try:
        linux.unshare("mnt")
        linux.stop_sharing_mounts()
    except OSError as error:
        raise HostError(
            f"cannot make a mount namespace: {error.strerror}; a container needs `--privileged`, "
            "and a chroot a root that is a mount point"
        ) from None


class Child:
    def __init__(self, pid: int, pipe: int | None) -> None:
        self.pid = pid
        self.ended = trio.Event()
        self.returncode: int | None = None
        self._pipe = pipe
        self._output = bytearray()
        self._printed = trio.Event()
        try:
            self._handle = os.pidfd_open(pid)
        except OSError:
            os.kill(pid, signal.SIGKILL)  # Nobody else would ever end it, or reap it.
            os.waitpid(pid, 0)
            raise

    @property
    def output(self) -> str:
        """The tail of the process's output."""
        return self._output.decode(errors="replace")

    @property
    def bytes_moved(self) -> int:
        """The number of bytes that the process has read and written, or 0 once it has ended."""
        with suppress(OSError):
            counts = re.findall(rb"[rw]char: (\d+)", linux.read_file(f"/proc/{self.pid}/io"))
            return sum(map(int, counts))
        return 0

    @property
    def cpu_seconds(self) -> float:
        with suppress(OSError):  # It has ended.
            return linux.cpu_seconds(self.pid)
        return 0.0

    @property
    def is_runnable(self) -> bool:
        """Whether one of its threads runs, or waits for a CPU or a page."""
        with suppress(OSError):
            for thread in os.listdir(tasks := f"/proc/{self.pid}/task"):  # noqa: PTH208
                status = linux.read_file(f"{tasks}/{thread}/stat").rpartition(b") ")[2]
                if status.startswith((b"R", b"D")):
                    return True
        return False

    async def wait_for_output(self, *any_of: str) -> None:
        """Wait until the process has printed one of these, or has ended."""
        while not (self.ended.is_set() or any(text in self.output for text in any_of)):
            await self._printed.wait()

    def signal(self, number: signal.Signals) -> None:
        if self.returncode is None:  # Until it is reaped, the pid is its own.
            os.kill(self.pid, number)

    async def kill(self) -> None:
        self.signal(signal.SIGKILL)
        # One that is stuck in the kernel is reaped later, and must not hold up its killer.
        with trio.move_on_after(KILL_TIMEOUT, shield=True):
            await self.ended.wait()

    async def supervise(self) -> None:
        """Reap the process when it ends. If cancelled, kill it."""
        try:
            await trio.lowlevel.wait_readable(self._handle)
        except trio.Cancelled:
            self.signal(signal.SIGKILL)
            with trio.CancelScope(shield=True):
                await trio.lowlevel.wait_readable(self._handle)
            raise
        finally:
            self.returncode = os.waitstatus_to_exitcode(os.waitpid(self.pid, os.WNOHANG)[1])  # noqa: ASYNC222
            os.close(self._handle)
            if self._pipe is not None:
                self._read_output()  # Its final output.
                trio.lowlevel.notify_closing(self._pipe)
                os.close(self._pipe)
                self._pipe = None
            self.ended.set()
            self._printed.set()

    async def collect_output(self) -> None:
        with suppress(trio.ClosedResourceError):
            while self._pipe is not None:
                await trio.lowlevel.wait_readable(self._pipe)
                if self._pipe is None or not self._read_output():
                    return
                await trio.sleep(OUTPUT_READ_INTERVAL)

    def _read_output(self) -> bool:
        """Keep what the pipe holds, and return whether more may come."""
        assert self._pipe is not None
        try:
            chunk = os.read(self._pipe, MAX_OUTPUT_SIZE)
        except BlockingIOError:
            return True
        if chunk:
            self._output += chunk
            del self._output[:-MAX_OUTPUT_SIZE]
            self._printed.set()
            self._printed = trio.Event()
        return bool(chunk)


class Launcher:
    def __init__(self, pid_namespace: int, nursery: trio.Nursery) -> None:
        self._pid_namespace = pid_namespace
        self._nursery = nursery

    async def spawn(
        self,
        command: Sequence[str | Path],
        *,
        stdin: int | None = None,
        pass_fds: Sequence[int] = (),
        keep_output: bool = True,
        confine: Callable[[ExitStack], list[spawning.Step]] | None = None,
    ) -> Child:
        """Start a child process in the node's PID namespace.

        `confine` runs in a thread, and returns what the child must do before its program starts.
        Such a child gets no environment, and its program must be a full path.
        """

        def start() -> Child:
            with ExitStack() as exits, ExitStack() as on_failure:
                arguments = list(map(os.fsencode, command))
                if confine is None:
                    arguments[0] = shutil.which(arguments[0]) or arguments[0]
                if (given := stdin) is None:
                    exits.callback(os.close, given := os.open(os.devnull, os.O_RDWR))
                pipe, output = None, _STANDARD_ERROR
                if keep_output:
                    pipe, output = os.pipe()
                    on_failure.callback(os.close, pipe)
                    exits.callback(os.close, output)
                    os.set_blocking(pipe, False)
                steps: list[spawning.Step] = confine(exits) if confine else [("chdir", b"/")]
                variables = {} if confine else os.environb
                with linux.inside("pid", self._pid_namespace):
                    pid = spawning.spawn(arguments, variables, (given, output), pass_fds, steps)
                child = Child(pid, pipe)
                on_failure.pop_all()
                return child

        child = await trio.to_thread.run_sync(start)
        self._nursery.start_soon(child.supervise)
        self._nursery.start_soon(child.collect_output)
        return child


@asynccontextmanager
async def open_launcher(
    cgroups: Sequence[str] = (), *, has_run_folder: bool = False
) -> AsyncIterator[Launcher]:
    """Create the PID namespace and the run folder. `cgroups` are removed once all children end."""
    run_folder = nullcontext() if has_run_folder else _run_folder()
    with _pid_namespace(cgroups) as (init, namespace), run_folder, first_error():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(_watch_init, init)
            yield Launcher(namespace, nursery)
            nursery.cancel_scope.cancel()


@contextmanager
def _run_folder() -> Iterator[None]:
    RUN_FOLDER.mkdir(exist_ok=True)
    # Changed pages are distinguished from holes here, which needs small pages.
    small_pages = ",huge=never" if Path("/sys/kernel/mm/transparent_hugepage").exists() else ""
    linux.mount_tmpfs(RUN_FOLDER, f"mode=0711,size=100%{small_pages}")
    try:
        _require_exact_holes(RUN_FOLDER / "probe")
        yield
    finally:
        linux.unmount(RUN_FOLDER)


def _require_exact_holes(probe: Path) -> None:
    with probe.open("wb", buffering=0) as file:
        probe.unlink()
        file.truncate(4096 * KIB)
        file.write(b"x")
        if file.seek(0, os.SEEK_HOLE) != 4 * KIB:
            raise HostError(
                "this host forces huge pages on tmpfs, which would corrupt snapshots; run "
                "`echo never > /sys/kernel/mm/transparent_hugepage/shmem_enabled`"
            )


@contextmanager
def _pid_namespace(cgroups: Sequence[str]) -> Iterator[tuple["subprocess.Popen[bytes]", int]]:
    with linux.inside("pid"):
        init = subprocess.Popen(
            ["sh", "-c", _INIT_SCRIPT, "warden", *cgroups],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
    with init:  # Leaving closes the pipe, and waits until the namespace is empty.
        namespace = linux.open_namespace("pid", init.pid)
        try:
            yield init, namespace
        finally:
            os.close(namespace)


async def _watch_init(init: "subprocess.Popen[bytes]") -> None:
    handle = os.pidfd_open(init.pid)
    try:
        await trio.lowlevel.wait_readable(handle)
    finally:
        os.close(handle)
    raise HostError("the first process of the node's PID namespace was killed, and all with it")
