"""The two operations that every feature is made of: restore, and capture."""

import logging
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import partial

import trio

from aenv import logs
from aenv.config import MIB
from aenv.errors import (
    AenvError,
    Conflict,
    Damaged,
    GuestError,
    GuestStalled,
    GuestUnresponsive,
    Unavailable,
    VmmError,
)
from aenv.sandbox.commit_queue import BACKGROUND_DELAY
from aenv.sandbox.disk_pressure import tmpfs_shortage
from aenv.sandbox.disks import volume_freezes
from aenv.sandbox.egress import EgressServices, MachineEgress
from aenv.sandbox.freezer import STALLED, Freeze, Freezer, thaw
from aenv.sandbox.history import History
from aenv.sandbox.hooks import Hooks
from aenv.sandbox.host import Host
from aenv.sandbox.metrics import Timing
from aenv.sandbox.recorder import Recorder
from aenv.sandbox.sleeper import Sleeper
from aenv.sandbox.snapshot import Memory, Snapshot, VolumeView
from aenv.storage.pins import Pins
from aenv.storage.records import EndReason, NetworkSettings
from aenv.tasks import first_error, race, time_limit
from aenv.teams import DEFAULT_TEAM
from aenv.vm.drivers.base import Vm
from aenv.vm.guest import Guest

START_TIMEOUT = 300.0
CAPTURE_TIMEOUT = 300.0
VMM_REPLY_TIMEOUT = 60.0
GUEST_REPLY_TIMEOUT = 10.0
TRUST_TIMEOUT = 30.0
# A guest with less keeps its pages after a capture, which saves it the faults on the snapshot's.
MAX_KEPT_SIZE = 32 * MIB

log = logging.getLogger(__name__)


def _warn(message: str) -> None:
    log.warning("a guest %s", message)


@dataclass(frozen=True)
class LaunchSpec:
    """What sets one machine apart from others of the same snapshot."""

    sandbox_id: str | None = None
    team: str = DEFAULT_TEAM
    identity: Mapping[str, str] = field(default_factory=dict)
    env: Mapping[str, str] = field(default_factory=dict)
    network: NetworkSettings = field(default_factory=NetworkSettings)
    egress_services: EgressServices | None = None  # If `network` may need a gateway.
    hooks: Hooks | None = None
    history: History | None = None
    volumes: tuple[VolumeView, ...] = ()  # Besides those of the snapshot.
    warn: Callable[[str], None] = _warn  # Tells its user.


class Machine:
    """One running guest. A single task starts it, commands it and closes it."""

    def __init__(self, host: Host, origin: Snapshot, spec: LaunchSpec) -> None:
        self.settings = origin.guest.replace(env={**origin.guest.env, **spec.env})
        self.env = {**self.settings.env, **spec.identity}
        self.trust_env: dict[str, str] | None = None  # Once it trusts its gateway's authority.
        self.hooks = spec.hooks
        self._egress = MachineEgress(spec.egress_services, host.background, spec.warn)
        self.timing = Timing()  # Of its start, or of its last capture.
        self.guest = Guest(lambda: resources.slot.new_socket())
        self.history = spec.history
        self.recorder = Recorder(spec.history, self.guest, self.settings.env, host.background)
        stopped = host.stopped.take(origin, spec.sandbox_id)
        resources = self.resources = stopped or host.warm_pool.take(origin)
        self._was_stopped = stopped is not None
        self._host = host
        self._origin = origin
        self._platform = origin.memory.platform if origin.memory else host.platform
        self._latest_id = origin.id
        self._spec = spec
        self.sleeper: Sleeper | None = None  # Once it has started.
        self._closed = self._was_held = False
        self._is_commanded = True  # Its VMM must answer: it is starting, or being captured.
        self._is_suspended = self._was_stalled = False
        self._freezer = Freezer(lambda: self.is_stalled)
        self._is_sealing = False  # Its volumes, which it has not frozen.
        self._next_stall = trio.Event()

    @classmethod
    async def restore(cls, host: Host, snapshot: Snapshot, spec: LaunchSpec) -> "Machine":
        """Run a snapshot on fresh overlays. One without memory boots."""
        if snapshot.memory and (reason := host.cannot_restore(snapshot.memory.platform)):
            raise Conflict(f"cannot restore snapshot {snapshot.id}: {reason}")
        kind = GuestUnresponsive if snapshot.memory else VmmError  # The first suggests a reboot.
        too_slow = kind(f"the guest did not answer within {START_TIMEOUT:.0f} s of its start")
        async with host.starts:
            machine = cls(host, snapshot, spec)
            stall = machine._next_stall
            try:
                with time_limit(START_TIMEOUT, too_slow):
                    await machine._start()
            except BaseException as error:
                await machine.aclose()
                if isinstance(error, OSError):
                    raise Unavailable(f"the host cannot start a machine: {error}") from error
                if isinstance(error, GuestError | GuestUnresponsive) and stall.is_set():
                    raise GuestStalled(STALLED) from error  # A reboot would lose its writes.
                raise
        machine.sleeper = host.memory.add(machine.resources, machine._follow_hold)
        return machine

    @property
    def bytes_moved(self) -> int:
        return self._vm.process.bytes_moved

    @property
    def is_stalled(self) -> bool:
        """Whether its guest stands still until the host's disk has room for its writes."""
        return self.resources.disks.is_stalled

    async def set_network(self, network: NetworkSettings) -> None:
        await self._egress.apply(self.resources.slot, network)
        await self._trust_gateway()

    def require_room_for_snapshot(self, *, memory: bool) -> None:
        """Refuse a capture, other than for a pause, that may take from the disk's reserve."""
        self._host.disk_pressure.require_room_for_snapshot(self._changed_memory() if memory else 0)

    async def capture(self, pins: Pins, *, memory: bool = True) -> Snapshot:
        async with self.hold(pins, memory=memory) as snapshot:
            return snapshot

    async def capture_disks(self, pins: Pins) -> Snapshot:
        """Capture its disks for a reader. No later snapshot names this one as its parent."""
        parent = self._latest_id
        try:
            return await self.capture(pins, memory=False)
        finally:
            self._latest_id = parent

    @asynccontextmanager
    async def hold(
        self, pins: Pins, *, memory: bool = True, volumes: Sequence[int] = ()
    ) -> AsyncIterator[Snapshot]:
        """Capture, and keep the guest stopped during the body. It resumes unless it was closed.

        The guest first writes out the `volumes` in those slots, which makes them fit to commit.
        """
        too_slow = Unavailable(f"the capture took more than {CAPTURE_TIMEOUT:.0f} s")
        self.timing = Timing()
        async with AsyncExitStack() as prepared, AsyncExitStack() as frozen:
            if await self.waits_for_store():
                raise Unavailable("the guest is waiting for the store, and cannot be captured now")
            room = await self._prepare_capture(prepared, memory=memory)
            if not memory:
                with self.timing.of("guest"):
                    await self._freeze(frozen, self.resources.disks.freezes(self.guest))
            elif volumes:
                with self.timing.of("guest"):
                    await self._try_to_freeze(frozen, volumes)
            with time_limit(CAPTURE_TIMEOUT, too_slow):
                await self.resources.disks.flush()  # Most of it now, while the guest still runs.
                if memory:
                    await self.resources.pager.page_in()
            snapshot, stopped_at = None, trio.current_time()
            try:
                self._set_commanded(True)
                with time_limit(CAPTURE_TIMEOUT, too_slow), self.timing.of("stall"):
                    snapshot = await self._seal(pins, memory=memory)
                await room.aclose()
                yield snapshot
            except OSError as error:
                cause = tmpfs_shortage() or error
                raise Unavailable(f"the host cannot capture the guest: {cause}") from error
            except VmmError as error:
                if shortage := tmpfs_shortage():
                    raise Unavailable(f"cannot capture the guest: {shortage}") from error
                raise
            finally:
                if not self._closed:
                    await self._resume_guest(snapshot, stopped_at)
                    with self.timing.of("guest"):
                        await self._thaw(frozen)

    async def seal_volumes(
        self, pins: Pins, slots: Sequence[int], *, force: bool
    ) -> list[VolumeView]:
        """Capture some volumes alone. With `force`, even if the guest is dead or does not help."""
        async with AsyncExitStack() as prepared, AsyncExitStack() as frozen:
            await self._prepare_capture(prepared, memory=False)
            try:
                if not force:
                    await self._freeze(frozen, volume_freezes(self.guest, slots))
                elif not await self._try_to_freeze(frozen, slots):
                    self._set_sealing(True)
                with time_limit(
                    CAPTURE_TIMEOUT, Unavailable("the volumes cannot be sealed in time")
                ):
                    return await self.resources.disks.volumes.seal(pins, slots)
            finally:
                self._set_sealing(False)
                await thaw(frozen)

    async def waits_for_store(self) -> bool:
        """Whether one of the guest's reads is slow. Its VMM cannot stop until that read ends."""
        with suppress(Unavailable):  # Its files are gone, and their reads with them.
            return await self.resources.waits_for_reads()
        return False

    async def is_responsive(self) -> bool:
        """Check that the agent answers, by setting the guest's clock."""
        if self.sleeper:
            self.sleeper.release()
        with trio.move_on_after(GUEST_REPLY_TIMEOUT), suppress(AenvError):
            await self.guest.set_clock()
            return True
        return False

    async def wait_for_end(self) -> tuple[EndReason, str]:
        """Wait until the machine ends by itself, and return the reason and the evidence."""
        await race(self._vm.wait_for_end, self._origin.lost.wait)
        try:
            fault = await self.resources.read_fault()
        except Unavailable as error:
            fault = str(error)
        return ("crashed", fault) if fault else self._vm.explain_end()

    def abort(self) -> None:
        """Kill the VMM from another task, so that whatever waits on it fails now."""
        self.resources.abort()

    def keep_stopped(self, captured: Snapshot) -> bool:
        """In the body of `hold`, try to close it but leave its VMM for a prompt resume."""
        has_hooks = self.hooks and self.hooks.are_called  # They expect a new namespace.
        sandbox_id, stopped = self._spec.sandbox_id, self._host.stopped
        if has_hooks or not (captured.memory and sandbox_id and self._vm.can_continue):
            return False
        if self.is_stalled or not stopped.has_room:
            return False
        self._close_guest()
        self._vm.clear_sandbox_id()
        stopped.add(self.resources, captured, sandbox_id)
        return True

    def close_in_background(self) -> None:
        """Close it without waiting for the kernel to tear its process down."""

        async def close_soon() -> None:
            async with aclosing(self.resources):
                await trio.sleep(BACKGROUND_DELAY)

        self._close_guest()
        self._host.background.start_soon(close_soon)

    async def aclose(self) -> None:
        self._close_guest()
        with self.timing.of("vmm"):
            await self.resources.aclose()

    @property
    def _vm(self) -> Vm:
        return self.resources.vm

    def _close_guest(self) -> None:
        self._closed = True
        self.guest.close()
        self._egress.close()
        if self.sleeper:
            self._host.memory.remove(self.sleeper)
        self._host.disk_pressure.machines.pop(self._changed_memory, None)

    def _changed_memory(self) -> int:
        changed = self._vm.resident.anonymous + self.resources.pager.uncaptured_bytes
        return min(changed, self.settings.memory)

    def _own_memory(self) -> int:
        """Roughly what its guest has in private pages, without the VMM's own."""
        return max(0, self._vm.resident.anonymous - self._host.driver.footprint)

    async def _prepare_capture(self, exits: AsyncExitStack, *, memory: bool) -> AsyncExitStack:
        """Keep it awake until `exits` closes. Returns a claim to memory for the capture's copy."""
        room = await exits.enter_async_context(AsyncExitStack())
        if memory and self.sleeper:
            size = self._own_memory() + await self.resources.pager.count_uncaptured()
            await room.enter_async_context(self._host.memory.room_for_capture(size, self.sleeper))
        if self.sleeper:
            await exits.enter_async_context(self.sleeper.kept_awake())
        return room

    def _set_commanded(self, is_commanded: bool) -> None:
        self._is_commanded = is_commanded
        self._follow_stall()

    def _set_sealing(self, is_sealing: bool) -> None:
        self._is_sealing = is_sealing
        self._follow_stall()

    def _follow_hold(self) -> None:
        if not self._was_held:
            self._was_held = True
            with logs.context(sandbox=self._spec.sandbox_id):
                self._spec.warn("is slowed down while the node is short of memory")
        self._follow_stall()

    def _follow_stall(self) -> None:
        """Keep the VMM suspended while it is stalled or held, except when it must take commands."""
        if self._closed:
            return
        is_stalled = self.is_stalled
        is_held = self.sleeper is not None and self.sleeper.held_since is not None
        if self._is_suspended != (
            (is_stalled or is_held or self._is_sealing) and not self._is_commanded
        ):
            self._is_suspended = not self._is_suspended
            self._vm.suspend(self._is_suspended)
        if is_stalled != self._was_stalled:
            self._was_stalled = is_stalled
            if is_stalled:
                self._next_stall.set()
                self._next_stall = trio.Event()
                self._spec.warn("is stalled until the node's disk has room for its writes")
            else:
                self._spec.warn("runs again, since the node's disk has room")
                self._host.background.start_soon(self.is_responsive)  # This sets its clock.

    async def _start(self) -> None:
        if self.resources.origin is None:
            await self.resources.load(self._origin, self.timing)
        await self.resources.disks.add_volumes(self._spec.volumes)
        await self._egress.apply(self.resources.slot, self._spec.network)
        self._vm.set_sandbox_id(self._spec.sandbox_id or "")
        if self._was_stopped:
            self._vm.jailed.cgroup.reserve_for_capture()
        else:
            self.resources.pager.is_stack_own = self._origin.sandbox_id == self._spec.sandbox_id
        if self.hooks and self.hooks.are_called:
            # Even if the start hook fails, since the extension may have done half of its work.
            self.resources.before_closing(self.hooks.stop)
            await self.hooks.start(self.resources.slot)
        try:
            with self.timing.of("vmm"):
                await self._vm.resume()
            self._host.disk_pressure.machines[self._changed_memory] = 0
            self.resources.disks.watch_stalls(self._follow_stall)
            self._set_commanded(False)
            with self.timing.of("guest"):
                await race(self._initialize_guest, partial(self._fail_at_end, "started"))
        except (VmmError, GuestError) as error:
            if fault := await self.resources.read_fault():
                raise Damaged(fault) from error
            raise

    async def _initialize_guest(self) -> None:
        if self._origin.memory is None:
            await self.guest.wait_booted()
            await self.guest.prepare()
            await self.resources.disks.mount_drives(self.guest)
        published = {"environ": self._environ()} if self._spec.env else {}
        mounted = len(self._origin.volumes) if self._origin.memory else 0
        mount = self.resources.disks.volume_mounts(self.guest, mounted)
        await self.guest.reset({**self._spec.identity, **published}, meanwhile=mount)
        await self._trust_gateway()

    def _environ(self) -> str:
        """For servers that began in the template, and so never saw the sandbox's variables."""
        variables = {**(self.trust_env or {}), **self._spec.env}
        return "".join(f"{name}={value}\0" for name, value in variables.items())

    async def _trust_gateway(self) -> None:
        if self._egress.authority is None or self.trust_env is not None:
            return
        try:
            with time_limit(TRUST_TIMEOUT, GuestError("it did not answer")):
                self.trust_env = await self.guest.trust(self._egress.authority, self.env)
                self.env |= self.trust_env
                await self.guest.publish("environ", self._environ())
        except AenvError as error:  # A full disk is no reason to refuse it a resume.
            self._spec.warn(f"may not trust the authority of its header rules: {error}")

    async def _fail_at_end(self, doing: str) -> None:
        _, evidence = await self.wait_for_end()
        raise VmmError(f"the guest ended as it {doing}: {evidence}")

    async def _try_to_freeze(self, until: AsyncExitStack, slots: Sequence[int]) -> bool:
        """A volume has a journal, so one that is not frozen is as after a power cut."""
        try:
            await self._freeze(until, volume_freezes(self.guest, slots))
        except (GuestUnresponsive, VmmError) as error:
            self._spec.warn(f"has volumes that lack what it has not synced, because {error}")
            return False
        return True

    async def _freeze(self, until: AsyncExitStack, freezes: list[Freeze]) -> None:
        """Freeze some of the guest's file systems, so that they are whole without its RAM."""
        freeze = partial(self._freezer.freeze, until, freezes, self._next_stall)
        await race(freeze, partial(self._fail_at_end, "froze"))

    async def _thaw(self, frozen: AsyncExitStack) -> None:
        await thaw(frozen)
        if not self.is_stalled:
            await self.is_responsive()  # Its clock may have stood still too.

    async def _seal(self, pins: Pins, *, memory: bool) -> Snapshot:
        with self.timing.of("vmm"):
            await self._vm.stop()
            state = await self._vm.save() if memory else None
        with first_error():
            async with trio.open_nursery() as nursery:
                if memory:
                    nursery.start_soon(self.resources.seal_ram)
                disks = await self.resources.disks.seal(pins, with_memory=memory)
        saved = None
        if state is not None:
            platform = self._platform.replace(vmm_version=self._host.driver.version)
            saved = Memory(platform, self.resources.captured_ram, self.resources.tools, state)
        snapshot = Snapshot(
            guest=self.settings,
            disk=disks.root,
            drives=disks.drives,
            volumes=disks.volumes,
            memory=saved,
            parent=self._latest_id,
            sandbox_id=self._spec.sandbox_id,
            team=self._spec.team,
        )
        self._latest_id = snapshot.id
        return pins.add(snapshot)

    async def _resume_guest(self, captured: Snapshot | None, stopped_at: float) -> None:
        with self.timing.of("vmm"):
            if captured and captured.memory and self._is_too_large_to_keep():
                await self.resources.pager.move_to(captured.memory.ram)
                with suppress(AenvError):
                    await captured.prefetch()
            await self._resume_vmm()
            self._set_commanded(False)
        self.timing.seconds["stall"] = trio.current_time() - stopped_at
        self._vm.jailed.cgroup.reserve_for_capture()

    def _is_too_large_to_keep(self) -> bool:
        """Whether it should give up its own copy of what was captured, and share the snapshot's."""
        if not self._vm.can_continue:
            return True
        return self._own_memory() + self.resources.pager.guest_bytes > MAX_KEPT_SIZE

    async def _resume_vmm(self) -> None:
        while True:
            try:
                with time_limit(VMM_REPLY_TIMEOUT, VmmError("the VMM does not answer")):
                    return await self._vm.resume()
            except (VmmError, OSError):
                if self._vm.process.ended.is_set():
                    raise
                if await self.resources.waits_for_reads():
                    await trio.sleep(1)
                elif await self.is_responsive():
                    return None  # The VMM's answer was late, or was to an earlier request.
                else:
                    await self._vm.process.kill()  # Never a frozen guest that is listed as running.
                    raise
