"""Builds the stages of a Dockerfile's plan into a disk, skipping the steps that are cached."""

import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

from aenv.build_plan import Download, MakeDirectory, Plan, Run, Stage, Step
from aenv.errors import InvalidRequest
from aenv.sandbox.snapshot import Size, Snapshot
from aenv.storage.pins import Pins
from aenv.storage.records import BuildRecord
from aenv.template.builds.bases import Base, open_image, open_template
from aenv.template.builds.build_machines import RunnerFailed, StepInputs, StepResult
from aenv.template.builds.build_store import BuildLog
from aenv.template.builds.outages import outlast_outage
from aenv.template.builds.recipe import Recipe
from aenv.template.builds.redaction import Redactor
from aenv.template.builds.services import BuildServices
from aenv.template.builds.steps import StepFailed, in_step
from aenv.template.guest_commands import Transcript, quote
from aenv.template.images.converter import DEFAULT_DISK_SIZE
from aenv.template.images.settings import with_image_config
from aenv.vm.guest.exec_limits import check_environment

T = TypeVar("T")


class PlanJob:
    def __init__(
        self, services: BuildServices, build: BuildRecord, recipe: Recipe, log: BuildLog, pins: Pins
    ) -> None:
        assert recipe.plan
        self._plan: Plan = recipe.plan
        self._services = services
        self._build = build
        self._recipe = recipe
        self._log = log
        self._pins = pins
        self._total = len(self._plan.steps)
        self._number = 0  # Of the latest step in the log.
        self._results: list[Snapshot] = []  # Of each stage so far.
        self._caches: dict[str, Snapshot] = {}  # The cache mounts that this build has written.

    async def run(self) -> Base:
        """Return the last stage's disk, with the plan's configuration and no memory."""
        plan = self._plan
        check_environment(plan.config.env)
        # All of them first, so that a wrong name fails before any step runs.
        bases = [await self._open_base(stage) for stage in plan.stages]
        for stage, base in zip(plan.stages, bases, strict=True):
            latest = base.snapshot if base else self._results[stage.parent or 0]
            for group in _groups(stage.steps):
                latest = await self._run_group(group, latest)
            self._results.append(latest)
        root = next(base for x, base in zip(plan.stages, bases, strict=True) if x is plan.root)
        assert root
        guest = with_image_config(root.snapshot.guest, plan.config)
        guest = guest.replace(workdir=guest.workdir or "/")
        last = self._results[-1]
        return root._replace(snapshot=replace(last, guest=guest, memory=None, original=last))

    async def _open_base(self, stage: Stage) -> Base | None:
        if stage.parent is not None:
            return None
        services, build, log, pins = self._services, self._build, self._log, self._pins
        if stage is not self._plan.root:  # A small disk is asked for the result alone.
            is_large = (build.disk_size or 0) > DEFAULT_DISK_SIZE
            build = build.replace(disk_size=build.disk_size if is_large else None, free_space=None)
        with in_step(log, "base", "the base"):
            if stage.template or stage.image:
                log.write(f"FROM {stage.template or stage.image}")
            if stage.template:
                open_base = partial(open_template, services, stage.template, without_memory=True)
            else:
                login = self._recipe.login_for(stage.image)
                open_base = partial(open_image, services, stage.image, login)
            return await self._patiently(partial(open_base, build, log, pins))

    async def _run_group(self, steps: Sequence[Step], parent: Snapshot) -> Snapshot:
        last = steps[-1]
        stages = {n: self._results[n] for n in last.sources if isinstance(n, int)}
        key = repr(("step", parent.id, steps, [stage.id for stage in stages.values()]))
        # Without a checksum, only the download can tell whether a URL's content has changed.
        is_volatile = isinstance(last, Download) and not last.checksum
        cached = None if self._recipe.force or is_volatile else await self._find_cached(key)
        for step in steps:
            self._number += 1
            self._log.step = str(self._number)
            self._log.write(
                f"[{self._number}/{self._total}] {'CACHED ' * bool(cached)}{step.title}"
            )
        if cached:
            return cached
        started, location = time.monotonic(), f"step {self._number} (line {last.line})"
        with in_step(self._log, str(self._number), location), Pins() as temporary:
            result = await self._run_steps(steps, parent, stages, location, temporary)
            for name, disk in result.caches.items():
                written = Snapshot(guest=parent.guest, disk=disk, memory=None)
                self._caches[name] = await self._store(_cache_key(name), written, overwrite=True)
            snapshot = Snapshot(guest=parent.guest, disk=result.disk, memory=None)
            key += result.answer * is_volatile
            snapshot = await self._store(key, snapshot, overwrite=self._recipe.force)
        if (seconds := time.monotonic() - started) >= 1:
            self._log.write(f"Done in {seconds:.1f} s")
        return snapshot

    async def _run_steps(
        self,
        steps: Sequence[Step],
        parent: Snapshot,
        stages: dict[int, Snapshot],
        location: str,
        pins: Pins,
    ) -> StepResult:
        last, given = steps[-1], self._recipe.secrets
        ids_of = last.ids_of if isinstance(last, Run) else lambda kind: []
        if missing := set(ids_of("secret")) - given.keys():
            raise InvalidRequest(f"the secret {min(missing)} was not given")
        inputs = StepInputs(
            stages={number: stage.disk for number, stage in stages.items()},
            caches={name: (await self._open_cache(name)).disk for name in ids_of("cache")},
            secrets={name: given[name] for name in ids_of("secret")},
        )
        # All secrets, since an earlier step may have left one in a file.
        output, redactor = Transcript(self._log.output), Redactor(given.values())

        async def on_output(data: bytes) -> None:
            output.write(redactor.feed(data))

        size = Size(self._build.cpus, self._build.memory)
        try:
            try:
                return await self._services.machines.run_steps(
                    steps, parent.disk, inputs, size, pins, self._log.write, on_output
                )
            finally:
                output.write(redactor.finish())
                output.finish()
        except RunnerFailed as error:
            if not isinstance(last, Run):
                raise StepFailed(f"{location}, {last.title}: {error}") from None
            failed = f"failed to run command {quote(last.title.removeprefix('RUN '))}"
            raise StepFailed(f"{failed}: {error} in {location}{output.tail}") from None

    async def _open_cache(self, name: str) -> Snapshot:
        """Open a cache mount. As in Docker, a build without the cache starts it empty."""
        found = self._caches.get(name)
        if not (found or self._recipe.force):
            found = await self._find_cached(_cache_key(name))
        empty = partial(self._services.images.open_empty, None, self._pins)
        return found or await self._patiently(empty)

    async def _find_cached(self, key: str) -> Snapshot | None:
        return await self._patiently(partial(self._services.cache.get, key, self._pins))

    async def _store(self, key: str, snapshot: Snapshot, *, overwrite: bool) -> Snapshot:
        put = partial(self._services.cache.put, key, snapshot, self._pins, replace=overwrite)
        return await outlast_outage(put, self._log.write, committing=snapshot)

    async def _patiently(self, call: Callable[[], Awaitable[T]]) -> T:
        return await outlast_outage(call, self._log.write)


def _groups(steps: Sequence[Step]) -> Iterator[list[Step]]:
    """Group the steps that share a machine: a WORKDIR is not worth one of its own."""
    group: list[Step] = []
    for step in steps:
        group.append(step)
        if not isinstance(step, MakeDirectory) or step is steps[-1]:
            yield group
            group = []


def _cache_key(name: str) -> str:
    return repr(("cache mount", name))
