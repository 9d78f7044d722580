"""Runs one build from its base to a snapshot, skipping the steps that are cached."""

import time
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import partial

from aenv.config import MIB
from aenv.image_config import SDK_DEFAULT_IMAGE, ImageConfig
from aenv.sandbox.machine import Machine
from aenv.sandbox.snapshot import Size, Snapshot
from aenv.storage.pins import Pins
from aenv.storage.records import BuildRecord, Startup
from aenv.template.boot import BASE, NO_COMMANDS, supervise
from aenv.template.builds.bases import Base, open_image, open_template
from aenv.template.builds.build_machines import wait_for_room
from aenv.template.builds.build_store import BuildLog
from aenv.template.builds.outages import outlast_outage
from aenv.template.builds.plan_job import PlanJob
from aenv.template.builds.recipe import Recipe, Step
from aenv.template.builds.services import BuildServices
from aenv.template.builds.steps import StepRunner, in_step
from aenv.template.guest_commands import MAX_QUOTED, quote, read_script
from aenv.template.images.settings import image_config_of

# What steps read and wrote would stay in the template's RAM. Beyond this, a new boot is cheaper.
MAX_PAGE_CACHE_SIZE = 128 * MIB


class BuildJob:
    _base: Snapshot
    _latest: Snapshot  # The result of the steps so far, except those since the last RUN or COPY.
    _size: Size
    _is_on_template: bool
    _inherited: Startup | None
    _image: ImageConfig  # Empty unless its command is to run.
    _systemd: bool

    def __init__(
        self, services: BuildServices, build: BuildRecord, recipe: Recipe, log: BuildLog, pins: Pins
    ) -> None:
        self._services = services
        self._build = build
        self._recipe = recipe
        self._log = log
        self._pins = pins
        self._steps: StepRunner | None = None  # No machine starts before the first cache miss.
        self._exits = AsyncExitStack()  # Closes the machine.

    async def run(self) -> tuple[Snapshot, Startup]:
        async with self._exits:
            self._start_from(await self._open_base())
            if self._recipe.disk_only:
                return await self._keep_disk(), NO_COMMANDS
            stages, last_steps = self._recipe.stages()
            for stage in stages:
                await self._run_stage(stage)
            final = await self._finalize(last_steps)
        return final, self._startup(final.guest.user, final.guest.workdir)

    async def _open_base(self) -> Base:
        services, recipe, log, pins = self._services, self._recipe, self._log, self._pins
        if recipe.plan:
            return await PlanJob(services, self._build, recipe, log, pins).run()
        image, template = recipe.image, recipe.template
        if template or SDK_DEFAULT_IMAGE.fullmatch(image or ""):
            open_base = partial(open_template, services, template or BASE)
        else:
            open_base = partial(open_image, services, image, recipe.login_for(image))
        with in_step(log, "base", "the base"):
            log.write(f"FROM {image or template}")
            return await outlast_outage(partial(open_base, self._build, log, pins), log.write)

    def _start_from(self, base: Base) -> None:
        build, recipe, snapshot = self._build, self._recipe, base.snapshot
        guest, memory = snapshot.guest, snapshot.memory
        self._is_on_template, self._inherited = base.is_template, base.startup
        self._image = image_config_of(guest) if recipe.run_entrypoint else ImageConfig()
        self._systemd = recipe.systemd or guest.systemd or self._image.starts_systemd
        self._size = Size(build.cpus or guest.cpus, build.memory or guest.memory)
        if recipe.escape:  # A Dockerfile starts as Docker would start it.
            user = "root" if base.is_template else guest.user
            guest = guest.replace(user=user, workdir=guest.workdir or "/")
        if guest.systemd:  # Steps run without it, since only the disk lasts between them.
            guest, memory = guest.replace(systemd=False), None
        self._base = self._latest = replace(snapshot, guest=guest, memory=memory, original=snapshot)

    async def _keep_disk(self) -> Snapshot:
        guest = self._size.cold_boot(self._latest).guest.replace(systemd=self._systemd)
        key = self._cache_key([], "disk", guest.model_dump())
        return await self._cache(
            key, Snapshot(guest=guest, disk=self._latest.disk, memory=None), []
        )

    async def _run_stage(self, stage: Sequence[Step]) -> None:
        key = self._cache_key(stage)
        if cached := await self._find_cached(key, stage):
            self._latest = cached
            return
        machine = (await self._run_steps(stage)).machine
        with in_step(self._log, str(stage[-1].number), stage[-1].location):
            # Without memory it is small, and serves machines of any size and kind.
            disk = await self._capture_disk(machine)
            # If another build was first, later stages go under its id, where a rebuild will look.
            self._latest = await self._cache(key, disk, stage)

    async def _finalize(self, stage: Sequence[Step]) -> Snapshot:
        services, booter, recipe = self._services, self._services.booter, self._recipe
        commands: tuple[object, ...] = recipe.start_command, recipe.ready_command, self._inherited
        if recipe.plan or recipe.run_entrypoint or self._systemd:
            commands += self._base.guest.model_dump(), self._image, self._systemd
        key = self._cache_key(stage, commands, self._size, services.host.platform)
        if cached := await self._find_cached(key, stage):
            return cached
        steps = await self._run_steps(stage)
        with in_step(self._log, "finalize", "the final step"):
            steps.unset_arguments()
            machine = steps.machine
            startup = self._startup(machine.settings.user, machine.settings.workdir)
            usage = await supervise(machine, machine.guest.usage)
            if (free := usage.disk_total - usage.disk_used) < (self._build.free_space or 0):
                self._log.write(f"Only {free // MIB} MiB of the disk are free.", "warn")
            for kind, command in (("Start", startup.command), ("Ready", startup.ready)):
                if command:
                    self._log.write(f"{kind} command: {quote(command)}")
            if self._systemd or usage.memory_cached > MAX_PAGE_CACHE_SIZE:
                machine.settings = machine.settings.replace(systemd=self._systemd)
                disk = await self._capture_disk(machine)
                await self._exits.aclose()
                machine = await self._open_machine(disk)
            final = await booter.finalize(machine, self._pins, startup, self._log.output)
            return await self._cache(key, final, stage)

    async def _capture_disk(self, machine: Machine) -> Snapshot:
        capture = partial(machine.capture, self._pins, memory=False)
        return await supervise(machine, partial(wait_for_room, capture, self._log.write))

    async def _cache(self, key: str, snapshot: Snapshot, stage: Sequence[Step]) -> Snapshot:
        cache, is_forced = self._services.cache, self._is_forced(stage)
        put = partial(cache.put, key, snapshot, self._pins, replace=is_forced)
        return await outlast_outage(put, self._log.write, committing=snapshot)

    def _cache_key(self, stage: Sequence[Step], *more: object) -> str:
        """Key a stage by the previous snapshot, so that a forced step invalidates all after it."""
        is_first_on_image = self._latest is self._base and not self._is_on_template
        if is_first_on_image or any(step.kind == "USER" for step in stage):
            more += (read_script("add-user.sh"),)  # The stage may add an account.
        return repr(("build", self._latest.id, self._recipe.escape, stage, *more))

    def _is_forced(self, stage: Sequence[Step]) -> bool:
        return self._recipe.force or any(step.force for step in stage)

    async def _find_cached(self, key: str, stage: Sequence[Step]) -> Snapshot | None:
        if self._steps or self._is_forced(stage):
            return None
        get = partial(self._services.cache.get, key, self._pins)
        if cached := await outlast_outage(get, self._log.write):
            for step in stage:
                self._log_step(step, "CACHED ")
        return cached

    async def _run_steps(self, stage: Sequence[Step]) -> StepRunner:
        steps = self._steps = self._steps or await self._start_machine()
        for step in stage:
            self._log_step(step)
            started = time.monotonic()
            with in_step(self._log, str(step.number), f"{step.location}, {step.kind}"):
                await supervise(steps.machine, partial(steps.run, step, self._log.output))
            if (seconds := time.monotonic() - started) >= 1:
                self._log.write(f"Done in {seconds:.1f} s")
        return steps

    async def _start_machine(self) -> StepRunner:
        services = self._services
        with in_step(self._log, "base", "the base"):
            start = services.booter.starting_point(self._latest, self._inherited, self._size)
            self._log.write("Restoring the machine" if start.memory else "Booting the machine")
            machine = await self._open_machine(start)
            steps = StepRunner(machine, self._recipe, services, self._base.guest.env)
            if start.memory:
                await supervise(machine, steps.kill_processes)
            elif self._latest is self._base and not self._is_on_template:
                await supervise(machine, steps.adapt_image)
            return steps

    async def _open_machine(self, snapshot: Snapshot) -> Machine:
        booter, enter = self._services.booter, self._exits.enter_async_context
        return await wait_for_room(lambda: enter(booter.open_machine(snapshot)), self._log.write)

    def _startup(self, user: str, workdir: str | None) -> Startup:
        """Choose the start and ready commands. A template inherits its base's by default."""
        command, ready = self._recipe.start_command, self._recipe.ready_command
        if not command and self._image.argv:
            command, ready = self._image.start_command, ready or self._image.health_command
        elif not command and self._inherited and self._inherited.command:
            return self._inherited.replace(ready=ready or self._inherited.ready)
        return Startup(command=command, ready=ready, user=user, workdir=workdir)

    def _log_step(self, step: Step, prefix: str = "") -> None:
        self._log.step = str(step.number)
        title = " ".join(step.title[:MAX_QUOTED].split())
        self._log.write(f"[{step.number}/{len(self._recipe.steps)}] {prefix}{title}")
