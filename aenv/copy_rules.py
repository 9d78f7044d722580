"""Which files a COPY takes, and with which mode, by BuildKit's rules.

The client applies them to the build context to know what to upload, and the machine that runs the
step applies them again. So this needs only the standard library and Docker's pattern matcher.
"""

# Paths stay strings: a tree of small files would make a Path object for each.
# ruff: noqa: PTH115, PTH208

import os
import posixpath
import re
import stat
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from e2b_dockerfile_utils import PatternMatcher

from aenv.errors import InvalidRequest

MAX_LINKS = 255

_WILDCARD = re.compile(r"(?:\\.|[^\\*?\[])*[*?\[]", re.DOTALL)
_CLASS_CHAR = r"(?:\\.|[^\\\]-])"
_TOKEN = re.compile(rf"\[(\^?)((?:{_CLASS_CHAR}(?:-{_CLASS_CHAR})?)+)\]|\\(.)|(.)", re.DOTALL)
_CLAUSE = re.compile(r"([ugoa]*)((?:[-+=](?:[ugo]|[rwxXst]*))+)")
_WHO = {"u": 0o4700, "g": 0o2070, "o": 0o1007, "a": 0o7777}
_PERMISSIONS = {"r": 0o444, "w": 0o222, "x": 0o111, "s": 0o6000, "t": 0o1000}


class Entry(NamedTuple):
    name: str  # Below the folder that is walked.
    status: os.stat_result
    is_selected: bool  # If not, it is a folder that only leads to a selected entry.


class Match(NamedTuple):
    """A file or folder that a source names."""

    name: str
    path: str  # With links followed.
    status: os.stat_result
    entries: Iterator[Entry]


class Tree:
    """A folder that stands for `/`. No path and no link leads out of it."""

    def __init__(self, root: str) -> None:
        self.root = root

    def lstat(self, path: str) -> os.stat_result | None:
        try:
            return os.lstat(self.root + path)
        except (FileNotFoundError, NotADirectoryError):
            return None

    def note_use(self, path: str) -> None:
        """Called for each part of a path that is resolved."""

    def resolve(self, path: str) -> str:
        """Follow every link in a path. It need not exist."""
        done, pending, links = "/", path.split("/")[::-1], 0
        while pending:
            candidate = clean(f"{done}/{pending.pop()}")
            if (status := self.lstat(candidate)) is not None:
                self.note_use(candidate)
            if status is None or not stat.S_ISLNK(status.st_mode):
                done = candidate
            elif (links := links + 1) > MAX_LINKS:
                raise InvalidRequest(f"{path} leads through a loop of links")
            else:
                target = os.readlink(self.root + candidate)
                done = "/" if target.startswith("/") else done
                pending += target.split("/")[::-1]
        return done

    def is_directory(self, path: str) -> bool:
        return (status := self.lstat(path)) is not None and stat.S_ISDIR(status.st_mode)

    def select(self, source: str, exclude: Sequence[str], *, parents: bool) -> Iterator[Match]:
        """Find what one source of a COPY names. Only a pattern may match nothing."""
        wanted = None
        if parents:
            folder, pivot, rest = source.partition("/./")
            if not _WILDCARD.match(source) and self.lstat(self._resolve_folder(source)) is None:
                raise self.not_found(source)
            source, wanted = (folder, rest) if pivot else ("/", source)
            wanted = clean(wanted).lstrip("/") or None
        for found in self._glob(clean(source)):
            if (status := self.lstat(path := self.resolve(found))) is None:
                raise self.not_found(found)
            is_folder = stat.S_ISDIR(status.st_mode)
            entries = self._walk(path, wanted, _matcher(exclude)) if is_folder else iter(())
            yield Match(posixpath.basename(found), path, status, entries)

    def not_found(self, path: str) -> InvalidRequest:
        return InvalidRequest(f"{path} was not found")

    def _resolve_folder(self, path: str) -> str:
        folder, name = posixpath.split(clean(path))
        return posixpath.join(self.resolve(folder), name)

    def _children(self, folder: str) -> Iterator[tuple[str, os.stat_result]]:
        for name in sorted(os.listdir(self.root + folder)):
            if (status := self.lstat(posixpath.join(folder, name))) is not None:
                yield name, status

    def _glob(self, pattern: str) -> list[str]:
        parts = pattern.split("/")
        first = next((n for n, part in enumerate(parts) if _WILDCARD.match(part)), None)
        if first is None:
            return [pattern]
        found = [self.resolve("/".join(parts[:first]))]
        for expression in map(_compile, parts[first:]):
            found = [
                posixpath.join(folder, name)
                for folder in filter(self.is_directory, found)
                for name, _ in self._children(folder)
                if expression.fullmatch(name)
            ]
        return found

    def _walk(self, top: str, wanted: str | None, excluded: PatternMatcher) -> Iterator[Entry]:
        """Yield entries depth first, each folder before what is in it."""
        unwanted = _matcher(["**", f"!{wanted}"] if wanted else [])
        filters = [matcher for matcher in (unwanted, excluded) if matcher.patterns]
        leading: list[Entry] = []  # Unselected folders on the way here, until one is needed.

        def visit(folder: str) -> Iterator[Entry]:
            for child, status in self._children(posixpath.join(top, folder)):
                name = posixpath.join(folder, child)
                against = [matcher for matcher in filters if matcher.matches(name)]
                if not against:
                    yield from leading
                    leading.clear()
                    yield Entry(name, status, True)
                if stat.S_ISDIR(status.st_mode) and all(x.may_match_under(name) for x in against):
                    leading.extend([Entry(name, status, False)] if against else [])
                    yield from visit(name)
                    del leading[-1:]

        return visit("")


def clean(path: str) -> str:
    """Make a path absolute, and drop its `.` and `..` without a look at any file."""
    return posixpath.normpath("/" + path.lstrip("/"))


def escape(name: str) -> str:
    """Make a pattern that matches only this name."""
    return re.sub(r"[*?\[\\]", r"[\\\g<0>]", name)


def apply_mode(change: str, mode: int) -> int:
    """Apply a `--chmod`, octal or symbolic, to a file's `st_mode`. Returns the permission bits."""
    if re.fullmatch(r"0*[0-7]{1,4}", change):
        return int(change, 8)
    bits = stat.S_IMODE(mode)
    searchable = 0o111 if stat.S_ISDIR(mode) or bits & 0o111 else 0
    for text in change.split(",") if change else ():
        if not (clause := _CLAUSE.fullmatch(text)):
            raise InvalidRequest(f"--chmod={change} is neither octal, like 755, nor like u+x")
        who = _union(_WHO[letter] for letter in clause[1] or "a")
        for operator, letters in re.findall(r"([-+=])([^-+=]*)", clause[2]):
            copied = {name: 0o111 * (bits >> 3 * n & 7) for n, name in enumerate("ogu")}
            meanings = _PERMISSIONS | copied | {"X": searchable}
            named = _union(meanings[letter] for letter in letters) & who
            kept = bits & ~{"+": 0, "-": named, "=": who}[operator]
            bits = kept if operator == "-" else kept | named
    return bits


def _union(masks: Iterator[int]) -> int:
    result = 0
    for mask in masks:
        result |= mask
    return result


def _matcher(patterns: Sequence[str]) -> PatternMatcher:
    try:
        return PatternMatcher(list(patterns))
    except ValueError as error:
        raise InvalidRequest(str(error)) from None


def _compile(pattern: str) -> re.Pattern[str]:
    """Translate a pattern of Go's `filepath.Match`. Unlike in `fnmatch`, `^` negates a class."""

    def member(found: re.Match[str]) -> str:
        return "-" if found[0] == "-" else re.escape(found[0][-1])

    def translate(token: re.Match[str]) -> str:
        negation, members, escaped, plain = token.groups()
        if members:
            inside = re.sub(r"(?s)\\?.", member, members)
            return f"[{negation}{inside}]"
        if plain in ("[", "\\"):
            raise re.error("a bracket or a backslash is unfinished")
        return {"*": ".*", "?": "."}.get(plain) or re.escape(escaped or plain)

    try:
        return re.compile(_TOKEN.sub(translate, re.sub(r"(?<!\\)\*+", "*", pattern)), re.DOTALL)
    except re.error as error:
        raise InvalidRequest(f"the pattern {pattern} is malformed: {error.msg}") from None
