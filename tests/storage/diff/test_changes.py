"""The list of changes, beside what the kernel says of the same two disks."""

import os
import random
import shutil
import stat
from contextlib import suppress
from itertools import count
from subprocess import CalledProcessError

import pytest

from aenv.storage.diff import listing as listing_module
from aenv.storage.diff.indexing import index_all, index_changes
from aenv.storage.layers.runs import BLOCK_SIZE
from tests.support.ext4_images import (
    Image,
    call,
    compare,
    listing,
    read_tree,
    summary,
    summary_of_trees,
)

# Raise it for a longer search.
SEEDS = int(os.environ.get("AENV_TEST_EXAMPLES", "1"))
GENERATIONS = 4


class Vandal:
    """Changes a tree at random."""

    def __init__(self, root, rng):
        self.root, self.rng, self.numbers = root, rng, count(rng.randrange(10**9))

    def change(self, times):
        actions = [getattr(self, name) for name in dir(self) if name.startswith("do_")]
        for _ in range(times):
            with suppress(IndexError, OSError):  # Nothing to do it to, or not to that.
                self.rng.choice(actions)()

    def pick(self, is_wanted=lambda mode: True):
        folder = self.root
        while folders := sorted(
            x.path for x in os.scandir(folder) if x.is_dir(follow_symlinks=False)
        ):
            if self.rng.random() < 0.3:
                break
            folder = self.root / self.rng.choice(folders)
        paths = [folder, *sorted(folder.iterdir())]
        return self.rng.choice([x for x in paths if is_wanted(x.lstat().st_mode)])

    def new_path(self, folder=None):
        stem = self.rng.choice([b"a", b"a.", b"\xc3\xa9", b"\xff\n", b"long" * 50])
        return (folder or self.pick(stat.S_ISDIR)) / os.fsdecode(stem + b"%d" % next(self.numbers))

    def write(self, path, offset, size):
        with path.open("r+b") as file:
            file.seek(offset)
            file.write(self.rng.randbytes(size))

    def do_create(self):
        self.new_path().write_bytes(self.rng.randbytes(self.rng.choice([0, 1, 4096, 70_000])))

    def do_create_many(self):
        folder = self.pick(stat.S_ISDIR)
        for _ in range(40):
            self.new_path(folder).touch()

    def do_mkdir(self):
        self.new_path().mkdir()

    def do_symlink(self):
        self.new_path().symlink_to("t" * self.rng.choice([1, 59, 60, 3000]))

    def do_mknod(self):
        kind = self.rng.choice([stat.S_IFIFO, stat.S_IFSOCK, stat.S_IFCHR, stat.S_IFBLK])
        os.mknod(self.new_path(), kind, os.makedev(4000, self.rng.randrange(1000)))

    def do_link(self):
        self.new_path().hardlink_to(self.pick(stat.S_ISREG))

    def do_overwrite(self):
        before = (path := self.pick(stat.S_ISREG)).stat()
        self.write(path, self.rng.randrange(before.st_size + 1), 1)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))

    def do_fragment(self):
        path = self.pick(stat.S_ISREG)
        for block in self.rng.sample(range(0, 200, 2), 12):
            self.write(path, block * BLOCK_SIZE, 10)

    def do_truncate(self):
        os.truncate(self.pick(stat.S_ISREG), self.rng.randrange(100_000))

    def do_fallocate(self):
        how = self.rng.choice(["--keep-size", "--punch-hole", "--zero-range", "--collapse-range"])
        where = [f"--{x}={self.rng.randrange(1, 50) * BLOCK_SIZE}" for x in ("offset", "length")]
        with suppress(CalledProcessError):
            call("fallocate", how, *where, self.pick(stat.S_ISREG))

    def do_rewrite_the_same(self):
        shutil.copy2(path := self.pick(stat.S_ISREG), copy := self.new_path())
        copy.rename(path)

    def do_rename(self):
        self.pick().rename(self.rng.choice([self.new_path, self.pick])())

    def do_delete(self):
        if (path := self.pick()) != self.root:
            shutil.rmtree(path) if stat.S_ISDIR(path.lstat().st_mode) else path.unlink()
        return path

    def do_replace(self):
        path = self.do_delete()
        self.rng.choice([path.mkdir, path.touch, lambda: path.symlink_to("elsewhere")])()

    def do_chmod(self):
        self.pick(lambda mode: not stat.S_ISLNK(mode)).chmod(self.rng.randrange(0o10000))

    def do_chown(self):
        os.lchown(self.pick(), self.rng.choice([0, 1 << 16]), self.rng.choice([0, 1 << 16]))

    def do_set_xattr(self):
        name, value = f"trusted.{self.rng.randrange(3)}", self.rng.choice([b"", b"v", b"v" * 500])
        os.setxattr(self.pick(), name, value, follow_symlinks=False)


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.parametrize(
    "features", ["", "^resize_inode,meta_bg", "^extent,^64bit,^metadata_csum,^dir_index"]
)
def test_random_changes_with_derived_indexes(tmp_path, features, seed):
    rng, images, trees = random.Random(f"{features}{seed}"), [], []
    image = Image.make(tmp_path, features, "64M")
    for _ in range(GENERATIONS):
        images.append(image := image.copy())
        with image.mounted() as root:
            Vandal(root, rng).change(60 if trees else 200)
            trees.append(read_tree(root))
    segments = [index_all(images[0].open())]
    for at, old in enumerate(images):
        if at:
            segments.append(index_changes(compare(images[at - 1], old, segments, verifies=False)))
        for new, tree in zip(images, trees, strict=True):
            found = summary(old, new, segments)
            assert found == summary_of_trees(trees[at], tree)
            assert list(found) == sorted(found)
            assert bool(found) == (new is not old)


def test_unrelated_file_systems(tmp_path):
    script = "mkdir a; seq 9000 > a/same; ln -s same a/link; echo %d > a/other"
    old = Image.make(tmp_path).run(script % 1)
    new = Image.make(tmp_path, "^flex_bg", "200M").run("touch first;" + script % 2)
    assert summary(old, new) == {b"/a/other": ["content"], b"/first": "added"}


def test_a_disk_that_grew_past_one_block_of_descriptors(tmp_path):
    old = Image.make(tmp_path, "^resize_inode,meta_bg", "256M", "-N", "32").run("echo 1 > kept")
    new = old.copy()
    call("resize2fs", "-f", new.path, "9G")
    new.run("touch $(seq 1100)")
    assert new.open().inode(64 * 16 + 1).type == stat.S_IFREG  # The first of group 64.
    assert summary(old, new) == {b"/%d" % number: "added" for number in range(1, 1101)}
    assert set(summary(new, old).values()) == {"deleted"}


def test_what_is_read_follows_the_change(tmp_path):
    read = []
    for files in 100, 7000:
        old = Image.make(tmp_path, "", "64M").run(
            f"mkdir d; cd d; seq -f %0250g {files} | xargs touch; echo 1 > one; seq 500000 > big"
        )
        new = old.copy().run("cd d; echo 2 > one; touch added big; rm $(printf %0250d 7)")
        assert len(summary(old, new)) == 3
        read.append(old.bytes_read + new.bytes_read)
    assert "Indirect levels: 1" in old.debugfs("htree /d")
    assert read[1] < 2 * read[0] < 100 * BLOCK_SIZE


def test_a_deep_extent_tree_in_a_huge_sparse_file(tmp_path):
    old = Image.make(tmp_path)
    with old.mounted() as root, (root / "sparse").open("wb", buffering=0) as file:
        for gib in range(1500):
            os.pwrite(file.fileno(), b"x", gib << 30)
    filled = old.copy().run("dd if=/dev/zero of=sparse bs=4k seek=9 count=2 conv=notrunc")
    assert summary(old, filled) == {}
    filled.write(filled.block_of("/sparse", 1400 << 18), 1, b"y")
    assert summary(old, filled) == {b"/sparse": ["content"]}


def test_a_path_past_path_max(tmp_path):
    new = (old := Image.make(tmp_path)).copy()
    with new.mounted() as root:
        folder = os.open(root, os.O_RDONLY)
        for _ in range(1500):
            os.mkdir("deep", dir_fd=folder)
            folder, parent = os.open("deep", os.O_RDONLY, dir_fd=folder), folder
            os.close(parent)
        os.close(folder)
    assert list(summary(old, new)) == [b"/deep" * depth for depth in range(1, 1501)]


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    old = Image.make(tmp_path_factory.mktemp("pair")).run("mkdir a ab; echo 1 > a/gone")
    script = (
        r"rm a/gone; ln -s $'\xfe' $'a/\xff'; echo hi > ab/f; chown 7:8 ab/f; chmod 4750 ab/f ."
    )
    return old, old.copy().run(script)


def test_the_fields_of_a_change(pair):
    root, gone, link, file = listing(*pair)["changes"]
    assert (root["path"], root["type"], root["fields"]) == ("/", "directory", ["mode"])
    assert (gone["kind"], gone["size"]) == ("deleted", 2)
    assert (link["path"], link["pathBase64"]) == ("/a/\ufffd", "L2Ev/w==")
    assert (link["target"], link["targetBase64"]) == ("\ufffd", "/g==")
    described = {"kind": "added", "type": "file", "size": 3, "mode": 0o4750, "uid": 7, "gid": 8}
    assert file == {"path": "/ab/f", **described}


def test_filters_match_whole_names(pair):
    assert list(summary(*pair, paths=(b"/a",))) == [b"/a/gone", b"/a/\xff"]
    assert list(summary(*pair, excluded=(b"/a",))) == [b"/", b"/ab/f"]
    assert list(summary(*pair, root=b"/ab", paths=(b"/a", b"/ab/f"))) == [b"/ab/f"]
    assert summary(*pair, paths=(b"/a/go",)) == summary(*pair, excluded=(b"",)) == {}


@pytest.mark.parametrize(("limit", "is_truncated"), [(3, True), (4, False)])
def test_a_long_list_says_that_it_was_cut(pair, monkeypatch, limit, is_truncated):
    whole = listing(*pair)["changes"]
    monkeypatch.setattr(listing_module, "MAX_CHANGES", limit)
    assert listing(*pair) == {"since": "base", "truncated": is_truncated, "changes": whole[:limit]}
