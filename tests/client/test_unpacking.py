"""Archives that a hostile guest could answer `aenv cp ID:top target/got` with."""

import os
import stat
import tarfile
from contextlib import suppress
from itertools import chain, repeat

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from aenv.client.archives.unpacking import unpack
from aenv.errors import AenvError

END = bytes(1024)


def entry(name, kind=tarfile.REGTYPE, link="", content=b"", **fields):
    header = tarfile.TarInfo(name)
    header.type, header.linkname, header.size = kind, link, len(content)
    for field, value in fields.items():
        setattr(header, field, value)
    return header.tobuf(tarfile.GNU_FORMAT) + content + bytes(-len(content) % 512)


def file(name, **fields):
    return entry(name, content=b"from the guest", **fields)


def folder(name, **fields):
    return entry(name, tarfile.DIRTYPE, **{"mode": 0o755, **fields})


def symlink(name, target):
    return entry(name, tarfile.SYMTYPE, target)


def hardlink(name, target):
    return entry(name, tarfile.LNKTYPE, target)


class Disk:
    """A target that holds links to what lies outside it."""

    def __init__(self, root):
        self.root, self.target = root, root / "target"
        self.got = self.target / "got"
        self.got.mkdir(parents=True)
        (root / "outside").mkdir()
        for secret in root / "outside/secret", root / "outside/shared", self.target / "neighbour":
            secret.write_text("secret")
        (self.got / "old-link").symlink_to(root / "outside")
        (self.got / "old-file-link").symlink_to(root / "outside/secret")
        (self.got / "old-hardlink").hardlink_to(root / "outside/shared")
        self._before = self._outside()

    def unpack(self, *blocks, name="top"):
        return unpack(iter([folder(name), *blocks]), name, self.target, "got")

    def check(self):
        assert self._outside() == self._before
        assert (self.root / "outside/secret").stat().st_nlink == 1
        assert (self.root / "outside/shared").stat().st_nlink <= 2
        assert not list(self.root.rglob(".aenv-*"))

    def _outside(self):
        paths = [x for x in self.root.rglob("*") if not x.is_relative_to(self.got)]
        return {x: (x.lstat().st_mode, x.is_file() and x.read_bytes()) for x in paths}


@pytest.fixture
def disk(tmp_path):
    yield (disk := Disk(tmp_path))
    disk.check()


NOT_ASKED, NO_FOLDER = "not a part of what was asked for", "is a link or a file"
HOSTILE = {
    "dots": ([file("top/../../outside/secret")], NOT_ASKED),
    "long dots": ([file("top/" + "./" * 100 + "../neighbour")], NOT_ASKED),
    "absolute": ([file("/top/new")], NOT_ASKED),
    "another name": ([file("neighbour")], NOT_ASKED),
    "the folder itself": ([folder(".", mode=0o777)], NOT_ASKED),
    "through its link": ([symlink("top/l", "../../outside"), file("top/l/new")], NO_FOLDER),
    "through an old link": ([file("top/old-link/secret")], NO_FOLDER),
    "mode through a link": ([folder("top/old-link", mode=0o777)], NO_FOLDER),
    "link over a folder": ([folder("top/d"), symlink("top/d", "../../outside")], "directory"),
    "link over the top": ([symlink("top", "../outside")], "directory"),
    "hard link out": ([hardlink("top/h", "../outside/secret")], NOT_ASKED),
    "hard link through a link": ([hardlink("top/h", "top/old-link/secret")], NO_FOLDER),
    "hard link to an old file": ([hardlink("top/h", "top/old-hardlink")], "did not bring"),
    "huge name": ([entry("x", tarfile.GNUTYPE_LONGNAME, size=1 << 40)], "a name is over"),
    "endless names": ([entry("x", tarfile.GNUTYPE_LONGNAME, content=b"a")] * 2, "given twice"),
    "huge pax header": ([entry("x", tarfile.XHDTYPE, size=1 << 40)], "unknown type"),
    "sparse": ([entry("top/s", tarfile.GNUTYPE_SPARSE)], "unknown type"),
    "negative size": ([entry("top/n", size=-512)], "impossible size"),
    "larger than the disk": ([entry("top/n", size=1 << 60)], "no room"),
    "cut short": ([entry("top/old-hardlink", size=4096)], "cut short"),
    "noise": ([b"\x01" * 512], "malformed"),
}


@pytest.mark.parametrize(("blocks", "reason"), HOSTILE.values(), ids=HOSTILE)
def test_it_is_refused(disk, blocks, reason):
    with pytest.raises(AenvError, match=reason):
        disk.unpack(*blocks, END)
    assert (disk.got / "old-hardlink").read_text() == "secret"


def test_links_are_replaced_and_never_written_through(disk):
    names = "old-file-link", "old-hardlink", "l"
    planted = symlink("top/l", "../../outside/secret")
    disk.unpack(planted, hardlink("top/h", "top/l"), *(file(f"top/{x}") for x in names), END)
    assert [(disk.got / name).read_text() for name in names] == ["from the guest"] * 3
    assert (disk.got / "h").is_symlink()


def test_it_gets_no_rights(disk):
    program = file("top/program", mode=0o6755, uid=1234, mtime=1 << 80)
    assert disk.unpack(program, entry("top/disk", tarfile.BLKTYPE, devmajor=8), END) == 1
    found = (disk.got / "program").stat()
    assert (stat.S_IMODE(found.st_mode), found.st_uid) == (0o755, os.getuid())
    assert not (disk.got / "disk").exists()


def test_a_folders_contents_cannot_turn_into_a_link(disk):
    with pytest.raises(AenvError, match="no folder where"):
        unpack(iter([symlink(".", "../outside"), END]), ".", disk.target, "new")


def test_it_cannot_go_on_for_ever(disk, monkeypatch):
    monkeypatch.setattr("aenv.client.archives.tar_stream.MAX_ENTRIES", 10)
    for endless, reason in (folder("top"), "over 10 entries"), (END, "after its end"):
        with pytest.raises(AenvError, match=reason):
            unpack(chain([folder("top")], repeat(endless)), "top", disk.target, "got")


PARTS = st.sampled_from(["a", "b", "..", ".", "", "old-link", "outside", "secret"])
PATHS = st.lists(PARTS, max_size=3).map("/".join)
NAMES = PATHS.map("top/{}".format)
LINKS = NAMES | PATHS | st.just("../../outside") | st.just("../../outside/secret")
ENTRIES = st.one_of(
    st.builds(file, NAMES),
    st.builds(folder, NAMES, mode=st.just(0o777)),
    st.builds(symlink, NAMES, LINKS),
    st.builds(hardlink, NAMES, LINKS),
)


@settings(deadline=None, database=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(st.lists(ENTRIES, max_size=6))
def test_no_sequence_of_entries_reaches_outside(tmp_path_factory, blocks):
    disk = Disk(tmp_path_factory.mktemp("disk"))
    with suppress(AenvError):
        disk.unpack(*blocks, END)
    disk.check()
