"""The two operations that every feature is made of: restore, and capture."""

import logging
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial

import trio

from aenv.errors import (
    AenvError,
    Conflict,
    Damaged,
    GuestError,
    GuestUnresponsive,
    Unavailable,
    VmmError,
)
from aenv.sandbox.hooks import Hooks
from aenv.sandbox.host import Host
from aenv.sandbox.snapshot import Memory, Snapshot
from aenv.sandbox.timing import BACKGROUND_DELAY, Timing
from aenv.storage.blocks.client import StackFile
from aenv.storage.records import EndReason
from aenv.tasks import first_error, race, time_limit
from aenv.vm.drivers.base import Vm
from aenv.vm.guest import Guest
from aenv.vm.network.rules import Egress

START_LIMIT = 300.0
CAPTURE_LIMIT = 300.0
VMM_REPLY_LIMIT = 60.0
FREEZE_LIMIT = 50.0
GUEST_REPLY_LIMIT = 10.0

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LaunchSpec:
    """Who a machine runs for."""

    sandbox_id: str | None = None
    identity: Mapping[str, str] = field(default_factory=dict)
    env: Mapping[str, str] = field(default_factory=dict)
    egress: Egress = field(default_factory=Egress)
    hooks: Hooks | None = None


class Machine:
    """One running guest. A single task starts it, gives it orders and closes it."""

    _captured_ram: StackFile  # The VMM's file of RAM, under the pages of every capture since.

    def __init__(self, host: Host, origin: Snapshot, spec: LaunchSpec) -> None:
        self.settings = origin.guest.replace(env={**origin.guest.env, **spec.env})
        self.env = {**self.settings.env, **spec.identity}
        self.hooks = spec.hooks
        self.timing = Timing()  # Of its start, or of its last capture.
        self.guest = Guest(lambda: resources.slot.new_socket())
        resources = self._resources = host.warm_pool.take(origin)
        self._host = host
        self._origin = origin
        self._platform = origin.memory.platform if origin.memory else host.platform
        self._latest_id = origin.id
        self._spec = spec
        self._closed = False

    @classmethod
    async def restore(cls, host: Host, snapshot: Snapshot, spec: LaunchSpec) -> "Machine":
        """Put fresh tops on the snapshot and run it. One without memory boots."""
        if snapshot.memory and (reason := host.cannot_restore(snapshot.memory.platform)):
            raise Conflict(f"cannot restore snapshot {snapshot.id}: {reason}")
        kind = GuestUnresponsive if snapshot.memory else VmmError  # The first suggests a reboot.
        too_slow = kind(f"the guest did not answer within {START_LIMIT:.0f} s of its start")
        async with host.starts:
            machine = cls(host, snapshot, spec)
            try:
                with time_limit(START_LIMIT, too_slow):
                    await machine._start()
            except BaseException as error:
                await machine.aclose()
                if isinstance(error, OSError):
                    raise Unavailable(f"the host cannot start a machine: {error}") from error
                raise
        return machine

    @property
    def bytes_moved(self) -> int:
        return self._vm.process.bytes_moved

    async def set_egress(self, egress: Egress) -> None:
        await self._resources.slot.set_egress(egress)

    async def capture(self, *, memory: bool = True) -> Snapshot:
        async with self.hold(memory=memory) as snapshot:
            return snapshot

    @asynccontextmanager
    async def hold(self, *, memory: bool = True) -> AsyncIterator[Snapshot]:
        """Capture, and keep the guest still during the body. It goes on unless that closes it."""
        too_slow = Unavailable(f"the capture took more than {CAPTURE_LIMIT:.0f} s")
        self.timing = Timing()
        async with AsyncExitStack() as frozen:
            await self._require_no_waiting_reads()
            if not memory:
                with self.timing.of("guest"):
                    await race(partial(self._freeze, frozen), partial(self._fail_at_end, "froze"))
            with time_limit(CAPTURE_LIMIT, too_slow):
                await self._resources.disks.flush()  # Most of it now, while the guest still runs.
            snapshot, stopped_at = None, trio.current_time()
            try:
                with time_limit(CAPTURE_LIMIT, too_slow), self.timing.of("stall"):
                    snapshot = await self._seal(memory=memory)
                yield snapshot
            except OSError as error:
                raise Unavailable(f"the host cannot capture the guest: {error}") from error
            finally:
                if not self._closed:
                    await self._proceed(snapshot, stopped_at)
                    with self.timing.of("guest"):
                        with trio.move_on_after(GUEST_REPLY_LIMIT), suppress(AenvError):
                            await frozen.aclose()
                        await self.is_responsive()  # Its clock may have stood still too.

    async def is_responsive(self) -> bool:
        """Asks by setting the guest's clock."""
        with trio.move_on_after(GUEST_REPLY_LIMIT), suppress(AenvError):
            await self.guest.set_clock()
            return True
        return False

    async def wait_for_end(self) -> tuple[EndReason, str]:
        """Returns if the machine ends by itself, with the reason and the evidence."""
        await race(self._vm.wait_for_end, self._resources.ram.client.ended.wait)
        try:
            fault = await self._resources.read_fault()
        except Unavailable as error:
            fault = str(error)
        return ("crashed", fault) if fault else self._vm.explain_end()

    def abort(self) -> None:
        """For another task: make whatever waits on the VMM fail now."""
        self._resources.abort()

    def close_in_background(self) -> None:
        """The guest never runs again, and nobody waits for the kernel to take its process apart."""

        async def close_soon() -> None:
            async with aclosing(self._resources):
                await trio.sleep(BACKGROUND_DELAY)

        self._closed = True
        self.guest.close()
        self._host.background.start_soon(close_soon)

    async def aclose(self) -> None:
        self._closed = True
        self.guest.close()
        with self.timing.of("vmm"):
            await self._resources.aclose()

    @property
    def _vm(self) -> Vm:
        return self._resources.vm

    async def _start(self) -> None:
        if self._resources.origin is None:
            await self._resources.load(self._origin, self.timing)
        self._captured_ram = self._resources.ram
        await self.set_egress(self._spec.egress)
        self._vm.set_sandbox_id(self._spec.sandbox_id or "")
        if self.hooks:
            # Even if the start hook fails, since the extension may have done half of its work.
            self._resources.before_closing(self.hooks.stop)
            await self.hooks.start(self._resources.slot.namespace)
        try:
            with self.timing.of("vmm"):
                await self._vm.resume()
            with self.timing.of("guest"):
                await race(self._greet, partial(self._fail_at_end, "started"))
        except (VmmError, GuestError) as error:
            if fault := await self._resources.read_fault():
                raise Damaged(fault) from error
            raise

    async def _greet(self) -> None:
        if self._origin.memory is None:
            await self.guest.wait_booted()
            await self.guest.prepare()
            await self._resources.disks.mount_drives(self.guest)
        # For servers that began in the template, and so never saw the sandbox's variables.
        environ = "".join(f"{name}={value}\0" for name, value in self._spec.env.items())
        published = {"environ": environ} if environ else {}
        await self.guest.reset({**self._spec.identity, **published})

    async def _fail_at_end(self, doing: str) -> None:
        _, evidence = await self.wait_for_end()
        raise VmmError(f"the guest ended as it {doing}: {evidence}")

    async def _require_no_waiting_reads(self) -> None:
        """A VMM cannot stop a guest in the middle of a read, and does not recover from trying."""
        if await self._resources.waits_for_reads():
            raise Unavailable("the guest is waiting for the store, and cannot be captured now")

    async def _freeze(self, until: AsyncExitStack) -> None:
        """A disk without its RAM is whole only if the guest has written everything out."""
        try:
            with time_limit(FREEZE_LIMIT, GuestError("it did not answer")):
                for path in self._resources.disks.writable_mounts():
                    await until.enter_async_context(self.guest.frozen(path))
        except AenvError as error:
            raise GuestUnresponsive(f"the guest cannot write out its disk: {error}") from error

    async def _seal(self, *, memory: bool) -> Snapshot:
        with self.timing.of("vmm"):
            await self._vm.stop()
            state = await self._vm.save() if memory else None
        with first_error():
            async with trio.open_nursery() as nursery:
                if memory:
                    nursery.start_soon(self._seal_ram)
                disk, drives = await self._resources.disks.seal()
        saved = None
        if state is not None:
            platform = self._platform.replace(vmm_version=self._host.driver.version)
            saved = Memory(platform, self._captured_ram, self._resources.tools, state)
        snapshot = Snapshot(
            guest=self.settings,
            disk=disk,
            drives=drives,
            memory=saved,
            parent=self._latest_id,
            sandbox_id=self._spec.sandbox_id,
        )
        self._latest_id = snapshot.id
        return snapshot

    async def _seal_ram(self) -> None:
        self._captured_ram = await self._captured_ram.extend(self._vm.changed_pages)
        self._vm.changed_pages.unlink()

    async def _proceed(self, captured: Snapshot | None, stopped_at: float) -> None:
        old = self._vm
        try:
            with self.timing.of("vmm"):
                if captured and captured.memory and not self._host.driver.save_resets_changes:
                    await captured.prefetch()
                    await self._move_to_new_vmm(captured.memory)
                await self._insist_on_proceeding()
            self.timing.seconds["stall"] = trio.current_time() - stopped_at
            await trio.to_thread.run_sync(self._vm.jailed.cgroup.reserve_for_capture)
        finally:
            if old is not self._vm:
                await old.aclose()

    async def _insist_on_proceeding(self) -> None:
        while True:
            try:
                with time_limit(VMM_REPLY_LIMIT, VmmError("the VMM does not answer")):
                    return await self._vm.resume()
            except (VmmError, OSError):
                if self._vm.process.ended.is_set():
                    raise
                if await self._resources.waits_for_reads():
                    await trio.sleep(1)
                elif await self.is_responsive():
                    return None  # The VMM's answer was late, or was to an earlier order.
                else:
                    await self._vm.process.kill()  # Never a frozen guest that is listed as running.
                    raise

    async def _move_to_new_vmm(self, memory: Memory) -> None:
        """So that the next capture holds only what changes from now on. Taps and disk stay."""
        hardware = replace(self._resources.hardware, ram=memory.ram.path)
        try:
            with time_limit(VMM_REPLY_LIMIT, VmmError("the new VMM does not answer")):
                vm = await self._host.driver.restore(hardware, memory.vmm_state)
            self._resources.replace_vm(vm, memory.ram)
            vm.set_sandbox_id(self._spec.sandbox_id or "")
        except (VmmError, OSError) as error:
            log.warning("a guest stays in its VMM, so its next capture will be larger: %s", error)
