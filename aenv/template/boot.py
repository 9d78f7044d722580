"""Boots a disk and captures it, so that it starts fast: for `base`, other sizes, and builds."""

import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import TypeVar

from aenv.config import MIB, Config
from aenv.errors import Damaged, GuestGone, InvalidRequest, NotFound
from aenv.ids import derived_id
from aenv.sandbox.admission import Admission
from aenv.sandbox.host import Host
from aenv.sandbox.machine import LaunchSpec, Machine
from aenv.sandbox.snapshot import Size, Snapshot
from aenv.storage.pins import Pins
from aenv.storage.records import GuestSettings, Startup
from aenv.tasks import race
from aenv.template.catalog import Catalog
from aenv.template.guest_commands import Log, run_startup
from aenv.template.names import Reference, ResolvedTemplate
from aenv.template.snapshot_cache import SnapshotCache
from aenv.vm.guest import Guest
from aenv.vm.network.rules import EVERYWHERE, Egress

BASE = "base"
NO_COMMANDS = Startup()
FIRST_COMMAND = "/bin/bash", "-l", "-c", "ls /"

T = TypeVar("T")

log = logging.getLogger(__name__)


class TemplateBooter:
    def __init__(
        self,
        config: Config,
        host: Host,
        admission: Admission,
        catalog: Catalog,
        cache: SnapshotCache,
    ) -> None:
        self._config = config
        self._host = host
        self._admission = admission
        self._catalog = catalog
        self._cache = cache

    async def ensure_base(self) -> None:
        """Make `base`, or remake it for another recipe or size or newer assets; not per host."""
        host = self._host
        guest = GuestSettings(cpus=self._config.base_cpus, memory=self._config.base_memory)
        recipe = derived_id(host.assets.revision, guest.cpus, guest.memory)
        try:
            current = await self._catalog.resolve(BASE)
        except NotFound:
            pass
        except Damaged as error:  # It may have been the user's own, so it is not overwritten.
            log.error("`base` cannot start: %s; restore it, or remove it and restart", error)
            return
        else:
            build = current.build
            with suppress(NotFound, Damaged), Pins() as pins:
                if build.recipe is None:  # It is the user's own.
                    await self._catalog.open(build.snapshot_id, pins)
                    return
                if build.recipe == recipe and build.created_at >= host.assets.made_at:
                    # A node with another VMM or CPU boots it now.
                    await self.open_at_size(current, Size(), pins)
                    return
        log.info("making the template `base`, which happens once: one boot and one capture")
        with Pins() as pins:
            disk = await (await host.blocks.client()).import_image(host.assets.base, pins)
            booted = await self.boot(Snapshot(guest=guest, disk=disk, memory=None), pins)
            await self._catalog.publish(booted, Reference(BASE), recipe=recipe, startup=NO_COMMANDS)

    async def open_at_size(self, template: ResolvedTemplate, size: Size, pins: Pins) -> Snapshot:
        """Open a template. If its RAM does not fit this host or size, boot it, once per store."""
        snapshot = await self._catalog.open(template.build.snapshot_id, pins)
        startup = template.build.startup
        start = self.starting_point(snapshot, startup, size)
        if start is snapshot or startup is None:
            return start

        async def boot_again() -> Snapshot:
            booted = await self.boot(start, pins, startup)
            booted.parent = snapshot.id
            return booted

        key = repr(("boot", snapshot.id, start.guest, startup, self._host.platform))
        return await self._cache.get_or_create(key, boot_again, pins)

    def starting_point(self, snapshot: Snapshot, startup: Startup | None, size: Size) -> Snapshot:
        """Return the snapshot if it is usable here at that size, else a cold boot of its disk."""
        guest, memory = snapshot.guest, snapshot.memory
        if size.fits(guest.cpus, guest.memory):
            is_foreign = memory and self._host.cannot_restore(memory.platform)
            if not (is_foreign and startup):
                return snapshot
        elif memory and startup is None:
            raise InvalidRequest(
                f"this snapshot holds live processes in a machine of {guest.cpus} CPUs and "
                f"{guest.memory // MIB} MiB, which cannot change; take one without memory instead"
            )
        return size.cold_boot(snapshot)

    @asynccontextmanager
    async def open_machine(self, snapshot: Snapshot) -> AsyncIterator[Machine]:
        with self._admission.reserve():
            machine = await Machine.restore(self._host, snapshot, LaunchSpec())
            async with aclosing(machine):
                yield machine

    async def boot(
        self, cold: Snapshot, pins: Pins, startup: Startup = NO_COMMANDS, output: Log | None = None
    ) -> Snapshot:
        async with self.open_machine(cold) as machine:
            return await self.finalize(machine, pins, startup, output)

    async def finalize(
        self, machine: Machine, pins: Pins, startup: Startup, output: Log | None
    ) -> Snapshot:
        """Run the start command, wait until it is ready, and capture. That stops the machine."""
        guest, settings, timeout = machine.guest, machine.settings, self._config.ready_timeout
        await supervise(machine, partial(run_startup, guest, settings, startup, timeout, output))
        await supervise(machine, partial(warm_up, guest, settings.user))
        with Pins() as temporary:
            async with machine.hold(temporary) as snapshot:
                await machine.aclose()
            snapshot.parent = None
            return await self._record_working_set(snapshot, pins)

    async def _record_working_set(self, snapshot: Snapshot, pins: Pins) -> Snapshot:
        """Restore the snapshot once, to record which of its RAM a start touches."""
        assert snapshot.memory is not None
        unread = await snapshot.memory.ram.grow(snapshot.memory.ram.size, pins)
        snapshot = pins.add(replace(snapshot, memory=replace(snapshot.memory, ram=unread)))
        offline = LaunchSpec(egress=Egress(deny=(EVERYWHERE,)))  # Its servers must not be seen yet.
        async with aclosing(await Machine.restore(self._host, snapshot, offline)) as machine:
            command = partial(machine.guest.run, FIRST_COMMAND, user=machine.settings.user)
            await supervise(machine, command)
        snapshot.working_set = await unread.working_set()
        return snapshot


async def supervise(machine: Machine, work: Callable[[], Awaitable[T]]) -> T:
    """Run `work`, and fail if the guest dies meanwhile, since a dead guest never answers."""

    async def fail_on_exit() -> T:
        reason, evidence = await machine.wait_for_end()
        raise GuestGone(f"the guest ended ({reason.replace('_', ' ')}): {evidence}")

    return await race(work, fail_on_exit)


async def warm_up(guest: Guest, user: str) -> None:
    """Load common programs into the template's RAM, which all its sandboxes then share."""
    await guest.run(["/bin/bash", "-l", "-c", "ls / && python3 -c pass"], user=user)
    # The disk must be consistent without the RAM, since other sizes boot from it.
    async with guest.frozen():
        pass
