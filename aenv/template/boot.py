"""Boots a disk and captures it, so that it starts fast: for `base`, other sizes, and builds."""

import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import TypeVar

from aenv.config import MIB, Config
from aenv.errors import Conflict, Damaged, GuestGone, InvalidRequest, NotFound
from aenv.ids import new_id
from aenv.sandbox.admission import Admission
from aenv.sandbox.disks import has_volume_drive
from aenv.sandbox.egress import OFFLINE
from aenv.sandbox.host import Host
from aenv.sandbox.machine import LaunchSpec, Machine
from aenv.sandbox.snapshot import Size, Snapshot
from aenv.sandbox.usage import NOTHING, Usage
from aenv.storage.pins import Pins
from aenv.storage.records import Build, GuestSettings, Startup
from aenv.tasks import race
from aenv.teams import TeamScoped
from aenv.template.base_recipe import BaseRecipe
from aenv.template.catalog import Catalog
from aenv.template.guest_commands import Log, run_startup, wait_for_systemd
from aenv.template.names import Reference, ResolvedTemplate
from aenv.template.snapshot_cache import SnapshotCache
from aenv.vm.guest import Guest

BASE = "base"
NO_COMMANDS = Startup()
FIRST_COMMAND = "/bin/bash", "-l", "-c", "ls /"
# Each takes new pages from the guest's free memory, as the first command after a resume will.
TRACED_COMMANDS = 4

T = TypeVar("T")

log = logging.getLogger(__name__)


class TemplateBooter(TeamScoped):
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

    async def ensure_base(self, outdated_nodes: Sequence[str] = ()) -> None:
        """Make `base` if the store has none, or replace it if it is outdated or broken."""
        config, assets = self._config, self._host.assets
        recipe = BaseRecipe(assets.revision, assets.made_at, config.base_cpus, config.base_memory)
        try:
            current = await self._catalog.resolve(BASE)
        except NotFound:
            await self._make_base(recipe, None, "the store has none")
        except Damaged as error:  # It may have been the user's own, so it is not overwritten.
            log.error("`base` cannot start: %s; restore it, or remove it and restart", error)
        else:
            last, is_clustered = BaseRecipe.load(config.home), config.cluster is not None
            reason = recipe.reason_to_replace(current.build, last, is_clustered=is_clustered)
            if reason and outdated_nodes:  # They could not boot a newer one.
                log.info("`base` stays until these are upgraded: %s", " ".join(outdated_nodes))
                reason = None
            if reason := reason or await self._open_base(current, recipe):
                await self._make_base(recipe, current.build, reason)
        recipe.save(config.home)

    async def _open_base(self, base: ResolvedTemplate, recipe: BaseRecipe) -> str | None:
        """Get `base` ready to start here, or else return why this node should make it again."""
        build = base.build
        try:
            with Pins() as pins:
                if build.recipe is None:
                    await self._catalog.open(build.snapshot_id, pins)
                    return None
                await self.open_at_size(base, Size(), pins)  # Another VMM or CPU boots it now.
        except (NotFound, Damaged) as error:
            if build.recipe is not None:
                return str(error)
            # Stock Debian in place of the user's own would give wrong results without a sign.
            log.error("`base` cannot start: %s; restore it, or remove `base` and restart", error)
            return None
        if not recipe.has_size_of(build):
            log.warning(
                "the cluster's `base` keeps its %d CPUs and %d MiB, whatever base_cpus and "
                "base_memory say here; to resize it, change them on a node that has run, and "
                "restart that",
                *(build.cpus, build.memory // MIB),
            )
        return None

    async def _make_base(self, recipe: BaseRecipe, old: Build | None, reason: str) -> None:
        log.info("making the template `base`, with one boot and one capture: %s", reason)
        host, guest = self._host, GuestSettings(cpus=recipe.cpus, memory=recipe.memory)
        with Pins() as pins:
            disk = await (await host.blocks.client()).import_image(host.assets.base, pins)
            booted = await self.boot(Snapshot(guest=guest, disk=disk, memory=None), pins)
            with suppress(Conflict):  # Another node was first, and may have builds on its own.
                await self._catalog.publish_over(old, booted, Reference(BASE), recipe.label)

    async def open_at_size(self, template: ResolvedTemplate, size: Size, pins: Pins) -> Snapshot:
        """Open a template. If its RAM does not fit this host or size, boot it, once per store."""
        snapshot = await self._catalog.open(template.build.snapshot_id, pins)
        startup = template.build.startup
        start = self.starting_point(snapshot, startup, size)
        if start is snapshot or startup is None:
            return start
        # A node boots `base` for its own CPU as it starts, which no quota may prevent.
        is_counted = bool(startup.command) or size != Size()
        return await self._boot_once(start, startup, start.usage if is_counted else NOTHING, pins)

    async def fit_for_volumes(
        self, template: ResolvedTemplate, snapshot: Snapshot, pins: Pins
    ) -> Snapshot:
        """Boot an opened template again, once per store, if its machine is from before volumes."""
        startup = template.build.startup
        if snapshot.memory is None or has_volume_drive(snapshot) or startup is None:
            return snapshot
        return await self._boot_once(Size().cold_boot(snapshot), startup, snapshot.usage, pins)

    async def _boot_once(
        self, start: Snapshot, startup: Startup, usage: Usage, pins: Pins
    ) -> Snapshot:
        async def boot_again() -> Snapshot:
            async with self.claim_quota(usage):
                booted = await self.boot(start, pins, startup)
            booted.parent = start.id
            return booted

        key = repr(("boot", start.id, start.guest, startup, self._host.platform))
        return await self._cache.recall_or_create(key, boot_again, pins)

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

    def claim_quota(self, usage: Usage) -> AbstractAsyncContextManager[None]:
        """Count work against the team's quota that is no sandbox, and may run the team's code."""
        return self._admission.claim_quota(self.team, new_id(), usage)

    @asynccontextmanager
    async def open_machine(
        self, snapshot: Snapshot, spec: LaunchSpec | None = None
    ) -> AsyncIterator[Machine]:
        async with self._admission.reserve(self.team):
            spec = replace(spec or LaunchSpec(), team=self.team)
            machine = await Machine.restore(self._host, snapshot, spec)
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
        settings = settings.replace(env={**(machine.trust_env or {}), **settings.env})
        if settings.systemd:
            await supervise(machine, partial(wait_for_systemd, guest, timeout))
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
        result = pins.add(replace(snapshot, memory=replace(snapshot.memory, ram=unread)))
        offline = LaunchSpec(network=OFFLINE)  # Its servers must not be seen yet.
        with Pins() as temporary:
            traced = await snapshot.memory.ram.trace(temporary)
            copy = temporary.add(replace(snapshot, memory=replace(snapshot.memory, ram=traced)))
            async with aclosing(await Machine.restore(self._host, copy, offline)) as machine:
                command = partial(machine.guest.run, FIRST_COMMAND, user=machine.settings.user)
                for _ in range(TRACED_COMMANDS):
                    await supervise(machine, command)
            result.working_set = await traced.working_set()
        return result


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
