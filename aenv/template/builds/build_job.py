"""One build's way from its base to a snapshot, past every step that the cache already has."""

import re
import time
from collections.abc import Iterator, Sequence
from contextlib import AsyncExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial

from aenv.config import MIB, Config
from aenv.errors import AenvError, InvalidRequest
from aenv.sandbox.host import Host
from aenv.sandbox.snapshot import Size, Snapshot
from aenv.storage.pins import Pins
from aenv.storage.records import BuildRecord, Startup
from aenv.template.boot import BASE, Booter, supervise
from aenv.template.builds.build_store import BuildLog
from aenv.template.builds.recipe import Recipe, Step
from aenv.template.builds.steps import StepFailed, Steps
from aenv.template.builds.uploads import Uploads
from aenv.template.catalog import Catalog
from aenv.template.guest_commands import MAX_QUOTED, quote
from aenv.template.images.converter import ImageConverter
from aenv.template.snapshot_cache import SnapshotCache

# What steps read and wrote would stay in the template's RAM. Beyond this, a new boot is cheaper.
MAX_LEFTOVERS_IN_RAM = 128 * MIB

_SDK_DEFAULT_IMAGE = re.compile(r"(docker\.io/)?e2bdev/base(:latest)?")


@dataclass(frozen=True)
class BuildContext:
    """What all of a node's builds work with."""

    config: Config
    host: Host
    catalog: Catalog
    cache: SnapshotCache
    booter: Booter
    images: ImageConverter
    uploads: Uploads


class Job:
    _base: Snapshot
    _latest: Snapshot  # The result of the steps so far, but for those since the last RUN or COPY.
    _size: Size

    def __init__(
        self, context: BuildContext, build: BuildRecord, recipe: Recipe, log: BuildLog, pins: Pins
    ) -> None:
        self._context = context
        self._build = build
        self._recipe = recipe
        self._log = log
        self._pins = pins
        self._template = recipe.template
        if recipe.image and _SDK_DEFAULT_IMAGE.fullmatch(recipe.image):
            self._template = BASE
        self._inherited: Startup | None = None
        self._steps: Steps | None = None  # No machine starts until the cache lacks something.
        self._running = AsyncExitStack()

    async def run(self) -> tuple[Snapshot, Startup]:
        async with self._running:
            with self._at("base", "the base"):
                await self._open_base()
            stages, last_steps = self._recipe.stages()
            for stage in stages:
                await self._pass(stage)
            final = await self._finalize(last_steps)
        return final, self._startup(final.guest.user, final.guest.workdir)

    async def _open_base(self) -> None:
        context, build, recipe = self._context, self._build, self._recipe
        self._log.say(f"FROM {recipe.image or recipe.template}")
        if self._template:
            resolved = (await context.catalog.resolve(self._template)).build
            base, self._inherited = (
                await context.catalog.open(resolved.snapshot_id, self._pins),
                resolved.startup,
            )
            if build.disk_size not in (None, base.disk.size):
                raise InvalidRequest("diskSizeMB needs an image: a template's disk keeps its size")
            cpus, memory = base.guest.cpus, base.guest.memory
        else:
            base = await context.images.open(
                recipe.image or "",
                self._pins,
                login=recipe.login,
                disk_size=build.disk_size,
                free_space=build.free_space,
                log=self._log.output,
            )
            cpus, memory = context.config.base_cpus, context.config.base_memory
        if recipe.escape:  # A Dockerfile starts as Docker would start it.
            user = "root" if self._template else base.guest.user
            guest = base.guest.replace(user=user, workdir=base.guest.workdir or "/")
            base = replace(base, guest=guest, original=base)
        self._base = self._latest = base
        self._size = Size(build.cpus or cpus, build.memory or memory)

    async def _pass(self, stage: Sequence[Step]) -> None:
        key = self._key(stage)
        if cached := await self._look_up(key, stage):
            self._latest = cached
            return
        machine = (await self._perform(stage)).machine
        with self._at(str(stage[-1].number), stage[-1].place):
            # Without memory it is small, and serves machines of any size and kind.
            made = await supervise(machine, partial(machine.capture, self._pins, memory=False))
            # If another build was first, later stages go under its id, where a rebuild will look.
            self._latest = await self._context.cache.put(
                key, made, self._pins, replace=self._is_forced(stage)
            )

    async def _finalize(self, stage: Sequence[Step]) -> Snapshot:
        context, recipe = self._context, self._recipe
        commands = recipe.start_command, recipe.ready_command, self._inherited
        key = self._key(stage, commands, self._size, context.host.platform)
        if cached := await self._look_up(key, stage):
            return cached
        steps = await self._perform(stage)
        with self._at("finalize", "the final step"):
            steps.forget_arguments()
            machine = steps.machine
            startup = self._startup(machine.settings.user, machine.settings.workdir)
            usage = await supervise(machine, machine.guest.usage)
            if (free := usage.disk_total - usage.disk_used) < (self._build.free_space or 0):
                self._log.say(f"Only {free // MIB} MiB of the disk are free.", "warn")
            for kind, command in (("Start", startup.command), ("Ready", startup.ready)):
                if command:
                    self._log.say(f"{kind} command: {quote(command)}")
            if usage.memory_cached > MAX_LEFTOVERS_IN_RAM:
                disk = await supervise(machine, partial(machine.capture, self._pins, memory=False))
                await self._running.aclose()
                final = await context.booter.boot(disk, self._pins, startup, self._log.output)
            else:
                final = await context.booter.finish(machine, self._pins, startup, self._log.output)
            return await context.cache.put(key, final, self._pins, replace=self._is_forced(stage))

    def _key(self, stage: Sequence[Step], *more: object) -> str:
        """By the snapshot before, not by the steps before: a forced step outdates all after it."""
        return repr(("build", self._latest.id, self._recipe.escape, stage, *more))

    def _is_forced(self, stage: Sequence[Step]) -> bool:
        return self._recipe.force or any(step.force for step in stage)

    async def _look_up(self, key: str, stage: Sequence[Step]) -> Snapshot | None:
        if self._steps or self._is_forced(stage):
            return None
        if cached := await self._context.cache.get(key, self._pins):
            for step in stage:
                self._announce(step, "CACHED ")
        return cached

    async def _perform(self, stage: Sequence[Step]) -> Steps:
        steps = self._steps = self._steps or await self._start_machine()
        for step in stage:
            self._announce(step)
            started = time.monotonic()
            with self._at(str(step.number), f"{step.place}, {step.kind}"):
                await supervise(steps.machine, partial(steps.perform, step, self._log.output))
            if (seconds := time.monotonic() - started) >= 1:
                self._log.say(f"Done in {seconds:.1f} s")
        return steps

    async def _start_machine(self) -> Steps:
        context = self._context
        with self._at("base", "the base"):
            start = context.booter.starting_point(self._latest, self._inherited, self._size)
            self._log.say("Restoring the machine" if start.memory else "Booting the machine")
            machine = await self._running.enter_async_context(context.booter.machine(start))
            steps = Steps(machine, self._recipe, context.uploads, self._base.guest.env)
            if start.memory:
                await supervise(machine, steps.end_processes)
            elif self._latest is self._base and not self._template:
                await supervise(machine, steps.adapt_image)
            return steps

    def _startup(self, user: str, workdir: str | None) -> Startup:
        """A template that is built on another starts what that starts, unless it says otherwise."""
        command, ready = self._recipe.start_command, self._recipe.ready_command
        if not command and self._inherited and self._inherited.command:
            return self._inherited.replace(ready=ready or self._inherited.ready)
        return Startup(command=command, ready=ready, user=user, workdir=workdir)

    def _announce(self, step: Step, note: str = "") -> None:
        self._log.step = str(step.number)
        title = " ".join(step.title[:MAX_QUOTED].split())
        self._log.say(f"[{step.number}/{len(self._recipe.steps)}] {note}{title}")

    @contextmanager
    def _at(self, step: str, place: str) -> Iterator[None]:
        self._log.step = step
        try:
            yield
        except StepFailed:
            raise
        except AenvError as error:
            raise StepFailed(f"{place}: {error}") from error
