"""Patches as git applies them, and archives as GNU tar unpacks them."""

import io
import json
import os
import random
import stat
import struct
import tarfile

import pytest

from aenv.errors import TooLarge
from aenv.storage.diff import hunks, listing
from aenv.storage.diff.archive import write_archive
from aenv.storage.diff.changes import find_changes
from aenv.storage.diff.options import Options
from aenv.storage.diff.patch import write_patch
from tests.support.ext4_images import Image, call, compare, read_tree

BEFORE = r"""
    mkdir -p repo/{was-folder,moved/in,.git}; echo outside > outside; cd repo
    seq 100 > text; printf 'a\r\nb\r\n' > crlf; printf 'a\nb' > no-newline; printf 'a\n' > newline
    head -c 5000 /dev/urandom | tee binary > gone-binary; printf 'caf\xe9\n' > latin
    touch gone-empty filled; echo x | tee emptied script was-file was-folder/f moved/in/f owned
    echo x | tee 'with space' becomes-link private; ln -s text link; ln -s text was-link
    ln -s moved was-link-to-folder; mkdir becomes-link-too; echo x > becomes-link-too/f
    printf -- '-- a\n++ b\n\\ c\n' > marks
"""
AFTER = r"""
    echo changed > outside; cd repo
    sed -i '3d; 50s/$/!/; 90a new' text; printf 'a\r\nc\r\n' > crlf; printf 'a\nb\n' > no-newline
    printf a > newline; printf '\0' >> binary; printf 'caf\xe8\n' > latin; rm gone-*
    echo y > filled; : > emptied; touch new-empty; chmod +x script; echo z >> 'with space'
    rm -r was-* becomes-*; mkdir was-file; echo in > was-file/f; echo f | tee was-folder was-link
    ln -s $'\xff' becomes-link; ln -sfn $'two\nlines' link; mv moved renamed; ln text hard
    printf 'diff --git a/x b/x\n@@ -1 +1 @@\n\r\f\n' > marks; truncate -s 1M sparse
    for name in $'new\nline' $'\xff\t' 'q"uo\te' é ' lead' 'trail ' -dash 'a b/c'; do
        mkdir -p -- "$(dirname -- "$name")"; echo odd > "./$name"
    done
    mkdir was-link-to-folder; echo x > was-link-to-folder/f; ln -s text becomes-link-too
    touch 'empty "name"' $(printf %0200d 0)
    mkdir empty; mkfifo fifo; mknod device c 300 70000; chown 70000:5 owned; chmod 600 private
    touch .git/{HEAD,index} .GIT. 'GIT~1' 'a\.git'; ln -s x .gitmodules
"""
OMITTED = [
    ".GIT. (a path that git refuses)",
    ".git (a path that git refuses)",
    ".gitmodules (a path that git refuses)",
    "GIT~1 (a path that git refuses)",
    r'"a\134.git" (a path that git refuses)',
    "device (a device)",
    "empty (a directory)",
    "fifo (a fifo)",
    "owned (its owner)",
    "private (its mode)",
]
# Version 2: the owner, user 5, the group, the mask and all others.
ACL = struct.pack("<I" + "HHi" * 5, 2, 1, 6, -1, 2, 4, 5, 4, 4, -1, 16, 4, -1, 32, 4, -1)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    old = Image.make(tmp_path_factory.mktemp("formats")).run(BEFORE)
    new = old.copy().run(AFTER)
    with new.mounted() as root:
        os.setxattr(root / "repo/filled", "user.a=%b", b"\0\xff\n")
        os.setxattr(root / "repo/filled", "system.posix_acl_access", ACL)
        os.utime(root / "repo/filled", ns=(0, 5 * 10**18 + 7))
        os.mknod(root / "socket", stat.S_IFSOCK)
    return old, new


def patch_of(pair, root=b"/repo"):
    comparison = compare(*pair)
    return b"".join(write_patch(comparison, find_changes(comparison, Options(root=root)), root))


def archive_of(pair):
    comparison = compare(*pair)
    return b"".join(write_archive(comparison, find_changes(comparison, Options()), "base"))


def as_git_sees(folder):
    return {
        path: (entry["content"], entry["target"], entry["mode"] & stat.S_IXUSR)
        for path, entry in read_tree(folder).items()
        if entry["type"] in (stat.S_IFREG, stat.S_IFLNK) and b"git" not in path.lower()
    }


def test_git_applies_and_reverses_a_patch(pair, tmp_path):
    patch, work = patch_of(pair), tmp_path / "work"
    with pair[0].mounted("ro") as old, pair[1].mounted("ro") as new:
        call("cp", "-a", old / "repo", work)
        call("git", "apply", input=patch, cwd=work)
        assert as_git_sees(work) == as_git_sees(new / "repo")
        call(
            "git",
            "apply",
            "--reverse",
            "--exclude=was-*",
            "--exclude=becomes-*",
            input=patch,
            cwd=work,
        )
        assert (work / "binary").read_bytes() == (old / "repo/binary").read_bytes()
    notes = patch.decode().partition("diff --git")[0].splitlines()
    assert [line for line in notes if "filled" not in line] == [
        f"# Not in this patch: {what}" for what in OMITTED
    ]
    assert "# Not in this patch: filled (its xattrs)" in notes
    assert b"@@ -47,7 +46,7 @@\n 47\n 48\n 49\n-50\n+50!\n 51\n" in patch


@pytest.mark.parametrize("steps", [0, 40, hunks.MAX_FILE_STEPS])
def test_hunks_apply_however_few_steps_they_may_take(tmp_path, monkeypatch, steps):
    monkeypatch.setattr(hunks, "MAX_FILE_STEPS", steps)
    rng, patch, expected = random.Random(steps), b"", {}
    for number in range(100):
        old = bytes(rng.choices(b"ab\n\n\r", k=rng.randrange(600)))
        new = old[: rng.randrange(600)] + b"c" + old[rng.randrange(600) :]
        (tmp_path / str(number)).write_bytes(old)
        patch += b"--- a/%d\n+++ b/%d\n" % (number, number)
        patch += b"".join(hunks.HunkWriter().write(old, new))
        expected[str(number)] = new
    call("git", "apply", input=patch, cwd=tmp_path)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == expected


def test_lines_that_would_take_difflib_hours():
    old = b"".join(b"%d\n" % (number % 150) for number in range(200_000))
    written = b"".join(hunks.HunkWriter().write(old + b"a\n" + old, old + b"b\n" + old))
    assert written == b"@@ -199998,7 +199998,7 @@\n 47\n 48\n 49\n-a\n+b\n 0\n 1\n 2\n"


def test_tar_unpacks_an_archive(pair, tmp_path):
    archive = archive_of(pair)
    options = "--xattrs", "--xattrs-include=*", "--numeric-owner", "--warning=no-timestamp"
    call("tar", "-x", *options, input=archive, cwd=tmp_path)
    listed = json.loads((tmp_path / "changes.json").read_text())["changes"]
    with tarfile.open(fileobj=io.BytesIO(archive)) as opened:
        first, *paths = (os.fsencode(name).removeprefix(b"files") for name in opened.getnames())
    assert first == b"changes.json"
    assert [path.decode(errors="replace") for path in paths] == [
        x["path"] for x in listed if x["kind"] != "deleted" and x["type"] != "socket"
    ]
    with pair[1].mounted("ro") as root:
        expected, unpacked = read_tree(root), read_tree(tmp_path / "files")
    assert {x: unpacked[x] for x in paths} == {x: expected[x] for x in paths}
    assert (tmp_path / "files/repo/filled").stat().st_mtime_ns == 5 * 10**18 + 7


@pytest.mark.parametrize("write", [patch_of, archive_of])
def test_neither_is_ever_cut_short(pair, monkeypatch, write):
    monkeypatch.setattr(listing, "MAX_COMPLETE_CHANGES", 10)
    with pytest.raises(TooLarge, match="over 10 changes"):
        write(pair)
