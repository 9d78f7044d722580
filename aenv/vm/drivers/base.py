"""The interface of a VMM driver, and the code that both drivers share."""

import os
import re
import signal
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal, NamedTuple

import trio

from aenv.config import MIB
from aenv.errors import VmmError
from aenv.vm import linux
from aenv.vm.drivers import remapping
from aenv.vm.drivers.guest_ram import PAGE, GuestRam
from aenv.vm.isolation.jail import Jail
from aenv.vm.isolation.jailed_process import JailedProcess, VmmContext
from aenv.vm.network.slots import Slot

MAX_STATE_SIZE = 32 * MIB
MAX_EXCERPT = 600  # Characters of the console to quote.
# A kernel that halts, or has no way to power off, says so and leaves its VMM running.
HALTED = ("reboot: System halted", "reboot: Power off not available", "reboot: Power down")

# What a VMM sees in its folder, beside its disks.
RAM, STATE, CHANGED_PAGES = "ram", "state", "changed-pages"
SANDBOX_ID_FILE = "occupant"  # The sandbox's id, for operators. A VMM in the warm pool has none.

KERNEL_ARGUMENTS = (
    "console=ttyS0 quiet panic=-1 pci=off "
    # Clearing each page as it is allocated, or 2 MiB for one touched byte, only swells snapshots.
    "init_on_alloc=0 transparent_hugepage=madvise "
    # A guest is stopped during each capture, which it must not report as a lockup.
    "nowatchdog rcupdate.rcu_cpu_stall_suppress=1"
)

_SIGNAL_NAMES = {number.value: number.name for number in signal.Signals}

Ending = Literal["out_of_memory", "panic", "shutdown", "crashed"]


def explain_panic(console: str) -> tuple[Ending, str] | None:
    """Quote the kernel's last panic, if there was one, with the oops that led to it."""
    before, panicked, after = console.rpartition("Kernel panic")
    if not panicked:
        return None
    line = (panicked + after).splitlines()[0]
    ending: Ending = "out_of_memory" if "memory" in line else "panic"
    _, oopsed, oops = before.rpartition("Oops: ")
    if oopsed and "Fatal exception" in line:
        kind_and_place = re.findall(r"(?:Oops|RIP): [^\r\n]*", oopsed + oops)[:2]
        line += f" ({'; '.join(kind_and_place)})"
    return ending, line[:MAX_EXCERPT]


class Resident(NamedTuple):
    """The bytes that a VMM has in the host's RAM."""

    anonymous: int  # Its own, and what its guest has written since it last slept.
    of_files: int


class Disk(NamedTuple):
    path: Path
    read_only: bool


@dataclass(frozen=True)
class Hardware:
    """The CPUs, memory, disks and network of one VM. Any regular files can back them."""

    slot: Slot
    cpus: int
    memory: int
    ram: Path  # Mapped privately, and never written.
    disk: Path
    tools: Path
    drives: tuple[Disk, ...] = ()
    systemd: bool = False

    @property
    def boot_arguments(self) -> str:
        """Arguments that the kernel does not know, and so passes to the agent as variables."""
        return " aenv_init=systemd" if self.systemd else ""

    @property
    def files(self) -> dict[str, Path]:
        return {RAM: self.ram, **{name: disk.path for name, disk in self.disks.items()}}

    @property
    def disks(self) -> dict[str, Disk]:
        """The disks by their names in the VMM, in the guest's order: vda, vdb, ..."""
        extra = {f"drive{number}": drive for number, drive in enumerate(self.drives)}
        return {"disk": Disk(self.disk, False), "tools": Disk(self.tools, True), **extra}


class Vm(ABC):
    """One VMM process. It begins with the guest stopped."""

    ram: GuestRam  # Once it has a guest.
    # Whether its own seccomp filters forbid the calls that `remap` makes in it.
    forbids_remap: ClassVar[bool]

    def __init__(self, jailed: JailedProcess) -> None:
        self.jailed = jailed
        self.process = jailed.process
        self.folder = jailed.folder
        self.changed_pages = jailed.folder / CHANGED_PAGES

    @abstractmethod
    async def resume(self) -> None: ...

    @abstractmethod
    async def stop(self) -> None: ...

    @abstractmethod
    async def save(self) -> bytes:
        """Return the stopped guest's device state, and write `changed_pages`, a sparse file.

        That file holds at least every page written since it was last unlinked. So unlink it only
        once its pages are safe, and a capture that fails leaves the next one complete.
        """

    @abstractmethod
    async def _disconnect(self) -> None: ...

    @property
    def can_continue(self) -> bool:
        """Whether its next `save` would hold only new changes, with its RAM mapped as it is."""
        return True

    async def remap(
        self,
        files: Sequence[Path],
        extents: bytes,
        *,
        keep_private: bool = True,
        expected: bytes | None = None,
    ) -> int:
        """Map parts of the guest's RAM from other files, as `remapping.remap` describes."""
        return await remapping.remap(
            *(self.process, self.ram, files, extents),
            suspend_seccomp=self.forbids_remap,
            keep_private=keep_private,
            expected=expected,
        )

    def suspend(self, suspended: bool) -> None:
        """Freeze or thaw the whole process at once. Frozen, it takes no command but can be killed.

        Unlike `stop`, this waits for nothing, and the guest's clock goes on.
        """
        self.process.signal(signal.SIGSTOP if suspended else signal.SIGCONT)

    @property
    def resident(self) -> Resident:
        with suppress(OSError):
            _, total, of_files, *_ = linux.read_file(f"/proc/{self.process.pid}/statm").split()
            return Resident((int(total) - int(of_files)) * PAGE, int(of_files) * PAGE)
        return Resident(0, 0)

    def set_sandbox_id(self, name: str) -> None:
        self._create_file(SANDBOX_ID_FILE, name.encode())

    def clear_sandbox_id(self) -> None:
        with suppress(OSError):  # The VMM can write to the folder.
            (self.folder / SANDBOX_ID_FILE).unlink()

    async def aclose(self) -> None:
        with trio.CancelScope(shield=True):
            await self.jailed.aclose()
            await self._disconnect()

    async def wait_for_end(self) -> None:
        await self.process.wait_for_output(*HALTED)

    def explain_end(self) -> tuple[Ending, str]:
        """Return why the process ended by itself, and the evidence for that."""
        console = self.process.output
        if panic := explain_panic(console):
            return panic
        if self.process.returncode == 0 or any(words in console for words in HALTED):
            return "shutdown", "the guest rebooted or powered off"
        if self.jailed.cgroup.ran_out_of_memory:
            return "out_of_memory", "the host's kernel ended the VMM for want of memory"
        code = self.process.returncode or 0
        how = (
            f"by {_SIGNAL_NAMES.get(-code, f'signal {-code}')}"
            if code < 0
            else f"with status {code}"
        )
        return "crashed", f"the VMM ended {how}: {console[-MAX_EXCERPT:].strip()}".rstrip(": ")

    async def _connection_error(self) -> VmmError:
        """Return the error to raise for a broken control connection."""
        with trio.move_on_after(1):
            await self.process.ended.wait()
        return VmmError(self.explain_end()[1])

    def write_state(self, state: bytes) -> None:
        self._create_file(STATE, state)
        os.chown(f"{self.folder}/{STATE}", self.jailed.uid, self.jailed.uid, follow_symlinks=False)

    def _create_file(self, name: str, content: bytes) -> None:
        with open(f"{self.folder}/{name}", "xb") as file:  # Never through a link of the VMM's.
            file.write(content)

    def _take_state(self) -> bytes:
        # The VMM can write to the folder, so its contents are untrusted.
        path = self.folder / STATE
        with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            # A read allocates all that it asks for.
            state = file.read(min(os.fstat(file.fileno()).st_size, MAX_STATE_SIZE) + 1)
        path.unlink()
        if len(state) > MAX_STATE_SIZE:
            raise VmmError(f"the VMM's state is larger than {MAX_STATE_SIZE} bytes")
        return state


class Driver(ABC):
    name: ClassVar[str]
    # The mode that the VMM needs of the files that it only reads.
    shared_file_mode: ClassVar[int]
    # Whether its process can start before it is known what it will run.
    starts_blank: ClassVar[bool]
    # Roughly what a new machine takes of the host's memory before its guest does any work.
    footprint: ClassVar[int]

    def __init__(self, context: VmmContext, jail: Jail, version: str, cpu: str) -> None:
        self.version = version
        self.cpu = cpu
        self._context = context
        self._jail = jail

    async def start_blank(self, slot: Slot) -> Vm:
        """Start an empty VMM for a later `boot` or `restore`. Requires `starts_blank`."""
        raise NotImplementedError

    @abstractmethod
    async def boot(self, hardware: Hardware, blank: Vm | None = None) -> Vm: ...

    @abstractmethod
    async def restore(self, hardware: Hardware, state: bytes, blank: Vm | None = None) -> Vm: ...

    def can_load(self, version: str) -> bool:
        """Whether state from that version loads. Neither VMM's is stable across release series."""
        return parse_version(version)[:2] == parse_version(self.version)[:2]

    async def aclose(self) -> None:
        self._jail.close()


def parse_version(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")))
