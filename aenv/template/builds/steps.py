"""Runs the steps of an SDK's build inside its machine, by E2B's rules."""

import posixpath
import re
import stat
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import PurePosixPath

import trio

from aenv.config import KIB
from aenv.errors import AenvError, InvalidRequest, NotFound, Unauthenticated
from aenv.image_config import DEFAULT_PATH
from aenv.sandbox.machine import Machine
from aenv.template.builds.build_store import BuildLog
from aenv.template.builds.copy_archive import Placement, find_source, repack
from aenv.template.builds.expansion import expand_words
from aenv.template.builds.recipe import Recipe, Step
from aenv.template.builds.services import BuildServices
from aenv.template.guest_commands import (
    TOOLS,
    Log,
    Transcript,
    describe_exit,
    quote,
    run_script,
    run_shell,
    unpack,
)
from aenv.vm.guest.accounts import User
from aenv.vm.guest.exec_limits import check_environment

DEFAULT_USER = "user"
MAX_ENV_SIZE = 512 * KIB

_USER_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_.-]{0,31}")


class StepFailed(AenvError):
    """A failure whose message already names the step."""


@contextmanager
def in_step(log: BuildLog, step: str, location: str) -> Iterator[None]:
    """File the log's lines under a step, and have an error name its place."""
    log.step = step
    try:
        yield
    except StepFailed:
        raise
    except AenvError as error:
        raise StepFailed(f"{location}: {error}") from error


class StepRunner:
    def __init__(
        self, machine: Machine, recipe: Recipe, services: BuildServices, inherited: Collection[str]
    ) -> None:
        """`inherited` names the variables of the image or template that the build began with."""
        self.machine = machine
        self._guest = machine.guest
        self._recipe = recipe
        self._uploads = services.uploads
        self._launcher = services.host.launcher
        self._inherited = inherited

    async def adapt_image(self) -> None:
        """Add what programs written for E2B expect. For a Dockerfile, the image's own prevails."""
        plan, accounts = self._recipe.plan, await self._guest.files.accounts()
        if plan and not accounts.has_user(name := self.machine.settings.user.partition(":")[0]):
            raise InvalidRequest(f"the last USER, {quote(name)}, has no account in the image")
        is_images_own = plan is not None and accounts.has_user(DEFAULT_USER)
        if plan is None:
            await self._ensure_user(DEFAULT_USER)
        elif not is_images_own:
            taken = str((await self._user()).uid)  # USER may be a number without an account.
            await run_script(self._guest, "add-user.sh", DEFAULT_USER, taken)
        await run_script(self._guest, "adapt-image.sh", *["--no-sudo"] * is_images_own)
        if workdir := self.machine.settings.workdir:
            await self._guest.files.make_directories(workdir, await self._user())

    async def kill_processes(self) -> None:
        """Kill every process. As in Docker, only the disk lasts from one step to the next."""
        await self._guest.run([f"{TOOLS}/kill", "-KILL", "-1"])

    def unset_arguments(self) -> None:
        kept = {*self._recipe.names_set_by("ENV"), *self._inherited}
        unset = self._recipe.names_set_by("ARG") - kept
        env = self.machine.settings.env
        self._set(env={name: value for name, value in env.items() if name not in unset})

    async def run(self, step: Step, log: Log) -> None:
        if step.kind == "RUN":
            await self._run_command(step, log)
            return
        user = await self._user()
        given = {"PATH": DEFAULT_PATH, "HOME": user.home, "USER": user.name}
        env = given | self.machine.settings.env
        expand = partial(expand_words, self._launcher, env=env, escape=self._recipe.escape)
        match step.kind:
            case "ENV" | "ARG":
                kept = self._inherited if step.kind == "ARG" else ()
                pairs = zip(step.args[::2], step.args[1::2], strict=True)
                words = {name: word for name, word in pairs if name not in kept}
                self._set_env(dict(zip(words, await expand([*words.values()]), strict=True)))
            case "USER":
                (name,) = await expand(step.args)
                await self._ensure_user(name)
                self._set(user=name)
            case "WORKDIR":
                (folder,) = await expand(step.args)
                path = self._resolve(folder, user)
                await self._make_directory(path, user)
                self._set(workdir=path)
            case "COPY":
                source, destination, owner, mode = (*step.args, "", "")[:4]
                destination, owner = await expand([destination, owner])
                await self._copy(step, source, destination, owner, mode)

    async def _run_command(self, step: Step, log: Log) -> None:
        script, user = (*step.args, "")[:2]
        settings = self.machine.settings.replace(user=user or self.machine.settings.user)
        failed, output = f"failed to run command {quote(script)}", Transcript(log)
        try:
            code = await run_shell(self._guest, settings, script, output)
        except Unauthenticated as error:  # In E2B's words.
            raise StepFailed(f"{failed}: command failed: unauthenticated: {error}") from None
        if code:
            raise StepFailed(f"{failed}: {describe_exit(code)} in {step.location}{output.tail}")
        await self.kill_processes()

    async def _copy(
        self, step: Step, pattern: str, destination: str, owner: str, mode: str
    ) -> None:
        upload = await self._uploads.open(step.files_hash or "")
        source, is_file = await trio.to_thread.run_sync(find_source, upload, pattern)
        user = await self._user(owner)
        target = PurePosixPath(self._resolve(destination, await self._user()))
        if is_file and (destination.endswith(("/", "/.")) or await self._is_directory(str(target))):
            target /= source.name
        await self._make_directory(str(target.parent if is_file else target), user)
        # As in Docker, a number alone stands for the group too.
        gid = user.uid if owner.isdecimal() else user.gid
        placement = Placement(source, target, user.uid, gid, int(mode, 8) if mode else None)
        await unpack(self._guest, repack(upload, placement))

    async def _ensure_user(self, spec: str) -> None:
        name = spec.partition(":")[0]
        try:
            await self._user(name or ":")
        except Unauthenticated:
            if not _USER_NAME.fullmatch(name):
                raise InvalidRequest(f"{quote(name)} cannot name a user") from None
            await run_script(self._guest, "add-user.sh", name)
        await self._user(spec)  # Its group must exist.

    async def _user(self, spec: str = "") -> User:
        return (await self._guest.files.accounts()).user(spec or self.machine.settings.user)

    async def _make_directory(self, path: str, owner: User) -> None:
        await self._guest.files.make_directories(path, owner)
        if not await self._is_directory(path):
            raise InvalidRequest(f"{quote(path)} exists, and is not a directory")

    async def _is_directory(self, path: str) -> bool:
        try:
            return stat.S_ISDIR((await self._guest.files.stat(path, "user.")).target_mode)
        except NotFound:
            return False

    def _resolve(self, path: str, user: User) -> str:
        workdir = "" if path.partition("/")[0] == "~" else self.machine.settings.workdir
        return user.resolve(posixpath.join(workdir or "", path))

    def _set_env(self, variables: dict[str, str]) -> None:
        env = self.machine.settings.env | variables
        if sum(len(f"{name}={value}".encode()) for name, value in env.items()) > MAX_ENV_SIZE:
            raise InvalidRequest(f"the environment is over its limit of {MAX_ENV_SIZE} bytes")
        check_environment(env)
        self._set(env=env)

    def _set(self, **changes: object) -> None:
        self.machine.settings = self.machine.settings.replace(**changes)
