"""Decides which of a rollout's changes a judge applies, leaves out or refuses."""

from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import PurePosixPath

from e2b import InvalidArgumentException, SandboxException

from aenv.client.sdk.calls import Paths, path_list
from aenv.client.sdk.results import Change

MAX_NAMED = 5


class ChangesRefusedException(SandboxException):
    """A judge does not apply a rollout's diff, because of what the rollout did."""

    def __init__(self, message: str, changes: Sequence[Change] = ()) -> None:
        super().__init__(message)
        self.changes = tuple(changes)


def refusal(reason: str, changes: Sequence[Change]) -> ChangesRefusedException:
    named = ", ".join(map(str, changes[:MAX_NAMED]))
    more = f" and {len(changes) - MAX_NAMED:,} more" if len(changes) > MAX_NAMED else ""
    return ChangesRefusedException(f"{reason}: {named}{more}", changes)


def exact_path(change: Change) -> str:
    """A change's path in a form that no other file has, as `tarfile` decodes names."""
    return change.raw_path.decode(errors="surrogateescape")


def ancestors(path: str) -> Iterator[str]:
    """The folders above a path, nearest first, without the root."""
    while path := path.rpartition("/")[0]:
        yield path


class _Rules:
    """Absolute paths, and patterns for a name at any depth. Each covers all that lies under it."""

    def __init__(self, argument: str, given: Paths) -> None:
        self.paths: list[str] = []
        self.patterns: list[str] = []
        for text in path_list(given):
            parts = PurePosixPath(text).parts
            if text.startswith("/") and ".." not in parts and not set("*?") & set(text):
                self.paths.append("/" + "/".join(parts[1:]))
            elif len(parts) == 1 and parts[0] != "..":
                self.patterns.append(parts[0])
            else:
                raise InvalidArgumentException(
                    f"{argument} has {text!r}, which is neither an absolute path without `..` "
                    "and wildcards, nor a pattern for one name, such as 'test_*.py'"
                )

    def cover(self, path: str) -> bool:
        return any(f"{path}/".startswith(f"{each.rstrip('/')}/") for each in self.paths) or any(
            fnmatchcase(name, pattern) for pattern in self.patterns for name in path.split("/")[1:]
        )


class ChangeFilter:
    def __init__(self, paths: Paths, exclude: Paths, protect: Paths) -> None:
        self._paths = _Rules("paths", paths)
        self._exclude = _Rules("exclude", exclude)
        self._protect = _Rules("protect", protect)
        if self._paths.patterns:
            raise InvalidArgumentException(f"paths has {self._paths.patterns[0]!r}: give it from /")
        if hidden := [path for path in self._protect.paths if self._exclude.cover(path)]:
            raise InvalidArgumentException(f"protect has {hidden[0]!r}, which exclude leaves out")

    def __bool__(self) -> bool:
        return any(x.paths or x.patterns for x in (self._paths, self._exclude, self._protect))

    @property
    def paths_to_fetch(self) -> list[str]:
        return self._paths.paths and self._paths.paths + self._protect.paths

    @property
    def paths_to_skip(self) -> list[str]:
        return self._exclude.paths

    def select(self, changes: Sequence[Change]) -> list[Change]:
        """Return the changes to apply, of those that were fetched."""
        wanted, kept = [], set(self._exclude.paths + self._protect.paths)
        for change in changes:
            if not self._exclude.cover(path := exact_path(change)):
                wanted.append(change)
            elif change.kind == "deleted":
                kept.add(path)
        if protected := [each for each in wanted if self._protect.cover(exact_path(each))]:
            raise refusal("the rollout changed what is protected", protected)

        # A link in place of such a folder would put other files at the paths that are kept.
        holders = {folder for path in kept for folder in ancestors(path)}
        above = [each for each in wanted if exact_path(each) in holders]
        if replaced := [x for x in above if x.kind != "deleted" and x.type != "directory"]:
            raise refusal("the rollout replaced a folder above a path that is kept", replaced)
        return [x for x in wanted if x.kind != "deleted" or exact_path(x) not in holders]
