"""Odd paths, names and sizes, in the agent's calls and in the node's."""

import os
from collections.abc import Iterator
from contextlib import suppress

from aenv.errors import AenvError
from aenv.vm.guest import Guest
from aenv.vm.guest.accounts import ROOT
from aenv.vm.guest.files import write_calls
from aenv.vm.guest.link import Link
from aenv.vm.guest.watches import Watch
from aenv.vm.guest.wire import Call, Status

ALL_EVENTS = 0xFFF
OVERWRITE = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
UNNAMED = "open", "/work/t", os.O_WRONLY | os.O_TMPFILE, 0o600
UNCHANGED = -1, -1, -1, 0, (1 << 30) - 2

_LINKS = {
    "to_root": "/",
    "to_slashes": "///",
    "to_to_root": "to_root/",
    "to_dot": ".",
    "to_up": "..",
    "to_dir": "dir/",
    "to_file": "/work/t/file",
    "dangling": "gone",
    "loop": "loop",
    "long": "./" * 2045 + "file",
    "longest": "x" * 4095,
    "users/to_root": "/",
    "users/to_dir": "../dir",
    **{f"chain{n}": f"chain{n - 1}" if n else "/" for n in range(41)},
}
_NAMES = [
    *(name for name in _LINKS if not name.startswith("chain")),
    *("chain39", "chain40", "dir", "file", "new", "x" * 255, "x" * 256, "caf\udce9\n"),
]
PATHS = [
    *("", "/", "//", ".", "..", "/.", "/..", "/" * 4095, "/" * 4096, "x" * 4095, "x" * (1 << 20)),
    *("/work/t/".ljust(size, "/") + "f" for size in (4093, 4094, 4095)),
    *("/dev/fifo", "/dev/zero", "/dev/full", "/proc/self/exe", "/proc/self/root", "/proc/1/fd/4"),
    *(f"/work/t/{name}{end}" for name in _NAMES for end in ("", "/", "/.", "/..", "/new")),
]
NUMBERS = [0, 1, -1, 1 << 16, (1 << 31) - 1, 1 << 32, (1 << 63) - 1, -(1 << 63)]
TEXTS = ["", "x", "\udcff", *("x" * size for size in (63, 64, 65, 256, 257, 1 << 16, 3 << 20))]

PLANT_TREE: list[Call] = [
    ("remove", "/work/t"),
    *(("mkdir", path, 0o755, 0, 0) for path in ("/work", "/work/t", "/work/t/dir")),
    ("mkdir", "/work/t/users", 0o755, 1000, 1000),
    *write_calls("/work/t/file", b"text"),
    *(("symlink", target, f"/work/t/{name}") for name, target in _LINKS.items()),
]


def spawn(argv: list[str], *, kind: int = 0, number: int = 0, folder: str = "/") -> Call:
    """`number` is the size of the terminal, and the timeout."""
    return "spawn", argv[:1], argv, [], [folder], 0, 0, [], kind, number, number, number, b"label"


def calls_on_path(path: str) -> Iterator[list[Call]]:
    """Yield calls that belong together. The ones that destroy come last."""
    use = [("fstat",), ("write", b"x"), ("read", 0, 1), ("close",)]
    for flags in (
        os.O_RDONLY,
        os.O_RDWR,
        OVERWRITE | os.O_EXCL,
        OVERWRITE | os.O_NOFOLLOW,
        OVERWRITE,
    ):
        yield [("open", path, flags, 0o644), *use]
    yield [("stat", path, ""), ("statfs", path), ("list", path, 1, "")]
    yield [("freeze", path), ("thaw",)]
    yield [("spawn_if", [(path, b"text"), (path,)], *spawn(["/bin/true"])[1:])]
    yield [("watch", path, ALL_EVENTS, False, True, "")]
    yield [("keep_watch", "w", path, ALL_EVENTS, False, True, ""), ("drain_watch", "w")]
    yield [("end_watch", "w"), ("symlink", path, "/work/t/made"), ("stat", "/work/t/made", "")]
    yield [("describe", path, False), ("describe", path, True), ("export", path, 1, False)]
    yield [("mount_volume", 0, path, 0, 1 << 20, path, 0, path), ("grow_volume", 0, path, 0, 0)]
    yield [("set_attributes", path, follow, *UNCHANGED) for follow in (False, True)]
    yield [("link", path, "/work/t/linked"), ("link", "/work/t/linked", path)]
    yield [UNNAMED, ("link_file", path, 0, False, *UNCHANGED), ("close",)]
    yield [("mount", path, path, "none", 0, path), ("unmount", path, 0)]
    yield [("mkdir", path, 0o755, 0, 0), ("symlink", "x", path), ("rename", path, path)]
    yield [("rename", path, "/work/t/moved"), ("rename", "/work/t/moved", path), ("remove", path)]


def calls_with_number(number: int) -> Iterator[list[Call]]:
    yield [("set_clock", number), ("list", "/work", number, "")]
    yield [("open", "/work/t/file", number, number), ("fstat",), ("close",)]
    opened = ("open", "/work/t/file", os.O_RDWR, 0)
    yield [opened, ("read", number, number), ("fchown", number, number), ("fchmod", number)]
    yield [("mkdir", "/work/t/new", number, number, number)]
    yield [("mount", "x", "/work/t/dir", "tmpfs", number, ""), ("unmount", "/work/t/dir", number)]
    yield [("watch", "/work", number, True, True, "")]
    yield [("signal", number, number), ("resize", number, number, number), ("follow", number)]
    yield [("signal_tree", number, number)]
    yield [
        ("export", "/work", number, True),
        ("set_attributes", "/work/t/file", True, *[number] * 5),
    ]
    yield [UNNAMED, ("link_file", "/work/t/file", number, True, *[number] * 5), ("close",)]
    partition = number, "/dev/null", number, number
    yield [("mount_volume", *partition, "/work", number, ""), ("grow_volume", *partition)]
    yield [("freeze_volume", number), ("thaw",), ("enter_volume", number)]
    yield [("spawn_tree", [], *spawn(["/bin/true"], number=number)[1:])]
    yield [("input", number, True, b""), ("close_input", number), ("processes",)]
    yield [("dial", ["127.0.0.1"], number, number)]
    for kind in 0, 1, 2, number:
        yield [spawn(["/bin/true"], kind=kind, number=number)]
    yield [("spawn", ["/bin/true"], ["true"], [], ["/"], number, number, [number], 0, 0, 0, 0, b"")]


def calls_with_text(text: str) -> Iterator[list[Call]]:
    yield [("seed", text), ("set_hostname", text), ("stat", "/work/t/file", text), (text,)]
    xattrs = [("set_xattr", text, b""), ("set_xattr", "user.a", text), ("remove_xattr", text)]
    yield [("open", "/work/t/file", os.O_RDWR, 0), *xattrs, ("write", text), ("fstat",)]
    yield [("keep_watch", text, "/work", ALL_EVENTS, True, True, ""), ("drain_watch", text)]
    yield [("end_watch", text), ("mount", "x", "/work/t/gone", text, 0, "")]
    yield [("dial", [text], 1, 1)]
    yield [spawn(["/bin/true"], folder=text)]
    yield [spawn([text[: 1 << 20]])]


def other_calls() -> Iterator[list[Call]]:
    yield [
        ("hello",),
        ("sync",),
        ("thaw",),
        ("close",),
        ("fstat",),
        ("read", 0, 1),
        ("drop_older",),
    ]
    yield [("dial", [], 1, 1)]
    yield [("freeze_commands",), ("freeze_commands",), ("thaw",), ("export", "/work", 9, True)]
    yield [spawn([])]
    yield [spawn(["/bin/true", *[""] * 100_000])]
    yield [("spawn", [], ["x"], [], [], 0, 0, [0] * 100_000, 0, 0, 0, 0, b"")]


def all_calls() -> Iterator[tuple[object, list[list[Call]]]]:
    """Yield each odd value, with the calls that take it. They expect a new `PLANT_TREE`."""
    for make, values in (
        (calls_on_path, PATHS),
        (calls_with_number, NUMBERS),
        (calls_with_text, TEXTS),
    ):
        yield from ((value, list(make(value))) for value in values)
    yield None, list(other_calls())


async def make_calls(link: Link, calls: list[Call]) -> None:
    """Wait for each answer, except that a watch is left as soon as it has begun."""
    async with link.connection() as connection:
        for call in calls:
            await connection.send(call)
            while not isinstance(await connection.next_frame(), Status):
                if call[0] == "watch":
                    return


async def use_as_the_node_does(guest: Guest, path: str) -> None:
    """Give a path to each of the node's file calls. They may refuse it, but the agent must live."""
    files = guest.files

    async def write() -> None:
        async with files.writer(path, ROOT, "user.", {}) as writer:
            await writer.write(b"text")

    async def read() -> None:
        async with files.reader(path) as reader:
            await reader.start(0, 9)
            while await reader.read():
                pass

    async def watch() -> None:
        await guest.watches.end(await guest.watches.keep(Watch(path, False, True, "")))

    for call in (
        write,
        read,
        watch,
        lambda: files.stat(path, ""),
        lambda: files.list(path, 1, "", lambda *_: None),
        lambda: files.make_directories(path, ROOT),
        lambda: files.rename(path, "/work/t/moved"),
        lambda: files.rename("/work/t/moved", path),
        lambda: files.remove(path),
    ):
        with suppress(AenvError):
            await call()
    await files.stat("/", "")
