"""Finds every file that Compose will read for a task, and refuses what cannot work in a sandbox.

Docker's own Compose runs them. But it would make an empty folder for a file that lies only on the
client, and the task would then fail without a word.
"""

import io
import os
import posixpath
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from dotenv import dotenv_values
from e2b_dockerfile_utils import ShellLex

from aenv.client.dockerfile.planner import PLATFORMS
from aenv.integrations.harbor.compose_files import (
    PROJECT_FOLDER,
    ComposeFile,
    Field,
    read_text,
    variables_in,
)

MAX_DEPTH = 32  # Of files and services that include or extend another.

# These stand for the sandbox's own, as they would for any Linux host's.
_HOST_PATHS = (
    *("/dev", "/proc", "/sys", "/run", "/var/run", "/tmp", "/logs", "/lib/modules"),
    *("/etc/localtime", "/etc/timezone"),
)
_UNSUPPORTED = (
    *("gpus", "models", "provider", "credential_spec", "external_links", "build.ssh"),
    "deploy.resources.reservations.devices",
)
_PATHS = (
    *("build", "build.context", "build.additional_contexts.*", "label_file"),
    *("env_file", "env_file.*", "env_file.*.path", "volumes.*.source"),
)
_EXTERNAL = tuple(f"{kind}.*.external" for kind in ("networks", "volumes", "secrets", "configs"))
_MEMORY_LIMITS = ("mem_limit", "deploy.resources.limits.memory")


class _Scope(NamedTuple):
    """What the values in one file mean."""

    folder: str  # In the sandbox. Relative paths start here.
    env: Mapping[str, str]
    depth: int = 0

    def values(self, parent: Field, *patterns: str) -> Iterator[tuple[Field, str]]:
        """Yield the matches that are not empty, with their variables expanded."""
        for field in parent.find(*patterns):
            if value := _expand(field.text, self.env):
                yield field, value

    def absolute(self, path: str) -> str:
        return posixpath.normpath(posixpath.join(self.folder, path))

    def nested(self, cause: Field, folder: str) -> "_Scope":
        if self.depth == MAX_DEPTH:
            raise cause.error(f" leads round in a circle, or over {MAX_DEPTH} deep")
        return _Scope(folder, self.env, self.depth + 1)


class ComposeSources:
    """A task's Compose files, with all that they include and extend. Making one checks them."""

    def __init__(self, folder: Path, paths: Sequence[Path], env: Mapping[str, str]) -> None:
        """`folder` is the task's `environment`, and `env` is what Compose could be given."""
        self._folder = folder.resolve()
        self.files = [ComposeFile(path) for path in paths]
        self.limited_services: set[str] = set()  # Those with a limit on memory.
        self._referenced: dict[Path, ComposeFile] = {}
        self._env_file_variables: set[str] = set()
        scope = self._with_env_files(_Scope(PROJECT_FOLDER, env), [])
        for file in self.files:
            self._check_file(file, scope)

    def variables(self) -> set[str]:
        """The variables that they take from whoever runs them."""
        files = *self.files, *self._referenced.values()
        return self._env_file_variables.union(*(file.variables() for file in files))

    def for_build(self) -> tuple[list[str], set[str]]:
        """The texts of `files` that the images are built from, and the variables that they need."""
        if self._referenced:  # Those are read whole, and may name any service, volume or network.
            return [file.text for file in self.files], self.variables()
        names = self._env_file_variables.union(*(file.build_variables() for file in self.files))
        return [file.for_build() for file in self.files], names

    def _check_file(self, file: ComposeFile, scope: _Scope) -> None:
        for entry in file.root.find("include.*"):
            self._check_include(entry, scope)
        for service in file.root.find("services.*"):
            self._check_service(service.keys[-1], service, file, scope)
        for field in file.root.find(*_EXTERNAL):
            if _expand(field.text, scope.env).lower() != "false":
                raise field.error(" is not supported, as the sandbox has only what the task makes")
        for field, value in scope.values(file.root, "secrets.*.file", "configs.*.file"):
            self._check_path(field, value, scope)

    def _check_include(self, entry: Field, scope: _Scope) -> None:
        named = [*scope.values(entry, "path", "path.*")]
        named = named or [(entry, _expand(entry.text, scope.env))]
        files = [self._read(field, value, scope) for field, value in named]
        folder = posixpath.dirname(scope.absolute(named[0][1]))
        for field, value in scope.values(entry, "project_directory"):
            self._check_path(field, value, scope)
            folder = scope.absolute(value)
        env_files = scope.values(entry, "env_file", "env_file.*")
        paths = [self._locate(field, value, scope) for field, value in env_files]
        inner = self._with_env_files(scope.nested(entry, folder), paths)
        for file in files:
            self._check_file(file, inner)

    def _check_service(self, name: str, service: Field, file: ComposeFile, scope: _Scope) -> None:
        """Check one definition of the service `name`, and those that it extends."""
        for field in service.find(*_UNSUPPORTED):
            raise field.error(" is not supported")
        for field, value in scope.values(service, "runtime"):
            if value != "runc":
                raise field.error(f": {value} is not supported")
        for field, value in scope.values(service, "platform", "build.platforms.*"):
            if value.lower() not in PLATFORMS:
                raise field.error(f": {value} is not supported, only {PLATFORMS[0]}")
        for field, value in scope.values(service, "extra_hosts.*"):
            if value.endswith("host-gateway"):
                raise field.error(": host-gateway is not supported, as no service runs on the host")
        for field, value in scope.values(service, *_PATHS):
            self._check_path(field, value, scope)
        for field, value in scope.values(service, "volumes.*"):
            if ":" in value:
                self._check_path(field, value.partition(":")[0], scope)
        if any(service.find(*_MEMORY_LIMITS)):
            self.limited_services.add(name)
        for cause, base_name in scope.values(service, "extends", "extends.service"):
            folder = scope.folder
            for field, value in scope.values(service, "extends.file"):
                file = self._read(field, value, scope)
                folder = posixpath.dirname(scope.absolute(value))
            for base in file.root.find("services.*"):
                if base.keys[-1] == base_name:
                    self._check_service(name, base, file, scope.nested(cause, folder))

    def _check_path(self, field: Field, value: str, scope: _Scope) -> None:
        path = PurePosixPath(scope.absolute(value))
        is_known = self._on_client(str(path)) or any(map(path.is_relative_to, _HOST_PATHS))
        if value.startswith("~") or not is_known:
            raise field.error(f": {value} is not supported, as it is outside environment/")

    def _on_client(self, path: str) -> Path | None:
        """Find a path of the sandbox among the task's files. A link may lead out of them."""
        if not PurePosixPath(path).is_relative_to(PROJECT_FOLDER):
            return None
        own = Path(os.path.realpath(self._folder / posixpath.relpath(path, PROJECT_FOLDER)))
        return own if own.is_relative_to(self._folder) else None

    def _locate(self, field: Field, value: str, scope: _Scope) -> Path:
        path = self._on_client(scope.absolute(value))
        if not (path and path.is_file()):
            raise field.error(f": {value} is not supported, as it is no file in environment/")
        return path

    def _read(self, field: Field, value: str, scope: _Scope) -> ComposeFile:
        if (path := self._locate(field, value, scope)) not in self._referenced:
            self._referenced[path] = ComposeFile(path)
        return self._referenced[path]

    def _with_env_files(self, scope: _Scope, paths: Sequence[Path]) -> _Scope:
        """Add the variables of these files, or else of `.env`. Those of the scope prevail."""
        default = self._on_client(scope.absolute(".env"))
        added: dict[str, str] = {}
        for path in paths or ([default] if default and default.is_file() else []):
            self._env_file_variables |= variables_in(text := read_text(path))
            for name, value in dotenv_values(stream=io.StringIO(text), interpolate=False).items():
                added[name] = _expand(value or "", added | dict(scope.env))
        return scope._replace(env=added | dict(scope.env))


def _expand(text: str, env: Mapping[str, str]) -> str:
    lexer = ShellLex("\0", skip_process_quotes=True, env=env, skip_unset_env=False)
    with suppress(ValueError):  # Compose reports a variable that is required.
        return lexer.process_word(text.replace("$$", ""))
    return ""
