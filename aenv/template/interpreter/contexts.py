"""Contexts: a language, a directory, and the state of the cells that ran there."""

import os
import signal
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from http import HTTPStatus
from pathlib import Path

from .kernels import LANGUAGES, Event, Kernel, Variables

MAX_CONTEXTS = 128
DEFAULT_LANGUAGE = "python"
ALIASES = {"js": "javascript"}
# The node writes here at every create, resume and fork.
IDENTITY_DIR = Path("/run/e2b")


class HttpError(Exception):
    def __init__(self, status: HTTPStatus, message: str) -> None:
        super().__init__(message)
        self.status = status


class Context:
    def __init__(self, language: str, cwd: str) -> None:
        self.id = str(uuid.uuid4())
        self.language = language
        self.cwd = cwd
        self._lock = threading.Lock()
        self._kernel = Kernel(language, cwd)

    def describe(self) -> dict[str, str]:
        return {"id": self.id, "language": self.language, "cwd": self.cwd}

    def run(self, code: str, env: Variables, is_abandoned: Callable[[], bool]) -> Iterator[Event]:
        with self._lock:
            if is_abandoned():
                return
            if self._kernel.is_dead:
                self._kernel = Kernel(self.language, self.cwd)
            yield from self._kernel.run(code, _sandbox_variables(), env, is_abandoned)

    def restart(self) -> None:
        """Replace the kernel, even while it runs a cell that ignores interrupts."""
        old, self._kernel = self._kernel, Kernel(self.language, self.cwd)
        old.signal(signal.SIGKILL)

    def kill(self) -> None:
        self._kernel.signal(signal.SIGKILL)


class Contexts:
    def __init__(self) -> None:
        self._all: dict[str, Context] = {}
        self._defaults: dict[str, Context] = {}
        self._defaults_lock = threading.Lock()

    def listed(self) -> list[Context]:
        return list(self._all.values())

    def create(self, language: str | None, cwd: str | None) -> Context:
        if len(self._all) >= MAX_CONTEXTS:
            raise HttpError(HTTPStatus.CONFLICT, f"there are already {MAX_CONTEXTS} contexts")
        folder = Path.cwd() / os.path.expanduser(cwd or ".")  # noqa: PTH111
        if not os.access(folder / ".", os.X_OK) or not folder.is_dir():
            raise HttpError(HTTPStatus.BAD_REQUEST, f"cwd {cwd!r} is not a directory to be entered")
        context = Context(_check_language(language), str(folder))
        self._all[context.id] = context
        return context

    def default(self, language: str | None) -> Context:
        name = _check_language(language)
        with self._defaults_lock:
            if name not in self._defaults or self._defaults[name].id not in self._all:
                self._defaults[name] = self.create(name, None)
            return self._defaults[name]

    def find(self, context_id: str) -> Context:
        if context := self._all.get(context_id):
            return context
        raise HttpError(HTTPStatus.NOT_FOUND, f"context {context_id!r} was not found")

    def remove(self, context_id: str) -> None:
        self.find(context_id).kill()
        self._all.pop(context_id, None)


def _check_language(language: str | None) -> str:
    name = (language or DEFAULT_LANGUAGE).strip().lower()
    name = ALIASES.get(name, name)
    if name not in LANGUAGES:
        message = f"the language {name!r} is not supported; there are {', '.join(LANGUAGES)}"
        raise HttpError(HTTPStatus.BAD_REQUEST, message)
    return name


def _sandbox_variables() -> dict[str, str]:
    """Read the sandbox's variables, which did not exist when the template started this server."""
    variables: dict[str, str] = {}
    with suppress(FileNotFoundError):
        entries = os.fsdecode((IDENTITY_DIR / ".environ").read_bytes()).split("\0")
        variables.update(entry.partition("=")[::2] for entry in entries if entry)
    return variables | {path.name[1:]: path.read_text() for path in IDENTITY_DIR.glob(".E2B_*")}
