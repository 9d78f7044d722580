"""A converted tree is what umoci unpacks, and an archive can do nothing outside it."""

import hashlib
import os
import stat
import struct
import subprocess
import tarfile
from collections import defaultdict

import pytest

from aenv.config import GIB, MIB
from aenv.errors import InvalidRequest, TooLarge
from tests.template.images.registry import (
    busybox_layer,
    digest,
    entry,
    folder,
    hard_link,
    layer,
    symlink,
)

NET_RAW = struct.pack("<5I", 0x0200_0001, 1 << 13, 0, 0, 0)
NOT_UTF8 = os.fsdecode(b"caf\xe9")


def xattrs(**values):
    return {
        f"SCHILY.xattr.{name.replace('_', '.')}": value.decode(errors="surrogateescape")
        for name, value in values.items()
    }


def tricky_layers():
    deep = "/".join(["d" * 200] * 3)
    lowest = layer(
        folder("."),
        *map(folder, ["opaque", "opaque/sub", "late", "late/kept", "gone", "gone/sub", "usr"]),
        *map(folder, ["usr/lib", "to-file", "links", "dev", "odd"]),
        *(entry(f"{name}/old", b"old") for name in ("opaque", "opaque/sub", "late", "late/kept")),
        entry("gone/sub/file"),
        entry("to-file/child"),
        entry("to-folder", b"a file at first"),
        entry("again", b"first"),
        symlink("lib", "usr/lib"),
        symlink("absolute", "/usr/lib"),
        symlink("replaced-link", "usr"),
        folder("attributes", pax_headers=xattrs(user_old=b"1")),
        entry("attributes/stays"),
        entry("links/one", b"shared"),
        hard_link("links/two", "links/one"),
        entry("links/split", b"before"),
        hard_link("links/split-too", "./links/split"),
        folder("home", 0o700, uid=1000, gid=1000),
        folder("team", 0o2775, gid=50),
        folder("team/plain"),
        entry("setuid", b"x", mode=0o6755, uid=7, gid=3_000_000),
        entry("ping", b"x", uid=5, pax_headers=xattrs(security_capability=NET_RAW, user_a=b"\xff")),
        entry("dev/null", type=tarfile.CHRTYPE, devmajor=1, devminor=3, mode=0o666),
        entry("dev/disk", type=tarfile.BLKTYPE, devmajor=259, devminor=70_000),
        entry("dev/fifo", type=tarfile.FIFOTYPE),
        entry("odd/precise", pax_headers={"mtime": "1700000000.123456789"}),
        entry("odd/closed", b"x", mode=0),
        entry("odd/holes", bytes(MIB) + b"x" + bytes(MIB - 1)),
        entry("odd/new\nline *"),
        symlink("odd/long-link", deep, uid=9),
    )
    middle = layer(
        folder("opaque"),
        entry("opaque/.wh..wh..opq"),
        entry("opaque/new", b"new"),
        folder("late/kept"),
        entry("late/kept/new"),
        entry("late/.wh..wh..opq"),
        folder("late/kept"),  # Or umoci would leave it with the time of the unpacking.
        entry(".wh.gone"),
        entry(".wh.again"),
        entry(".wh.never-there"),
        entry("same-layer"),
        entry(".wh.same-layer"),
        entry("to-file", b"now a file"),
        folder("to-folder"),
        folder("replaced-link"),
        entry("lib/by-relative-link"),
        entry("absolute/by-absolute-link"),
        folder("attributes", 0o750, pax_headers=xattrs(user_new=b"2")),
        hard_link("links/three", "links/one"),
        entry("links/split", b"after"),
    )
    top = layer(
        entry("again", b"second"),
        folder("gone"),
        *(folder(deep[:end]) for end in (200, 401, 602)),
        entry(f"{deep}/{'n' * 255}", b"long"),
        entry(f"odd/{NOT_UTF8}", b"latin"),
        entry("odd/漢字"),
        format=tarfile.GNU_FORMAT,
    )
    return lowest, middle, top


def describe(root):
    found, names_of_inode = {}, defaultdict(set)
    for path in root.rglob("*"):
        info, name = path.lstat(), str(path.relative_to(root))
        names_of_inode[info.st_ino].add(name)
        found[name] = {
            "mode": stat.filemode(info.st_mode),
            "owner": (info.st_uid, info.st_gid),
            "device": info.st_rdev,
            "modified": info.st_mtime_ns,
            "names": names_of_inode[info.st_ino],
            "target": path.is_symlink() and str(path.readlink()),
            "content": stat.S_ISREG(info.st_mode) and hashlib.sha256(path.read_bytes()).hexdigest(),
            "xattrs": {
                key: os.getxattr(path, key, follow_symlinks=False)
                for key in os.listxattr(path, follow_symlinks=False)
            },
        }
    return found


def unpack_with_umoci(reference, work):
    copy = ["skopeo", "copy", "-q", "--src-tls-verify=false", f"docker://{reference}"]
    subprocess.run([*copy, f"oci:{work}/layout:image"], check=True)
    subprocess.run(["umoci", "unpack", f"--image={work}/layout:image", work / "umoci"], check=True)
    return work / "umoci/rootfs"


async def test_the_tree_equals_what_umoci_unpacks(images, registry, mounted, tmp_path, pins):
    name = registry.push("tricky", busybox_layer(), *tricky_layers())
    expected = describe(unpack_with_umoci(name, tmp_path))
    with mounted(await images.open(name, pins)) as root:
        found = describe(root)
        assert found == expected
        assert [path.name for path in (root / "opaque").iterdir()] == ["new"]
        assert not list((root / "gone").iterdir())
        assert (root / "again").read_bytes() == b"second"
    assert found["links/one"]["names"] == {"links/one", "links/two", "links/three"}
    assert (found["home"]["mode"], found["home"]["owner"]) == ("drwx------", (1000, 1000))
    assert found["setuid"]["mode"] == "-rwsr-sr-x"
    assert found["ping"]["xattrs"] == {"security.capability": NET_RAW, "user.a": b"\xff"}
    assert f"odd/{NOT_UTF8}" in found


async def test_missing_folders_and_end_markers_are_no_fault(images, registry, mounted, pins):
    tar = layer(entry("a/b/c", b"content"))[:1024]
    name = registry.push("sloppy", tar, config={"WorkingDir": "work/here"})
    snapshot = await images.open(name, pins)
    with mounted(snapshot) as root:
        assert (root / "a/b/c").read_bytes() == b"content"
        assert stat.filemode((root / "a/b").stat().st_mode) == "drwxr-xr-x"
        assert (root / "work/here").is_dir()
    assert (snapshot.guest.user, snapshot.guest.workdir) == ("root", "/work/here")


async def test_an_archive_stays_inside_its_image(images, registry, mounted, tmp_path, pins):
    (outside := tmp_path / "outside").mkdir()
    (outside / "precious").write_text("untouched")
    upwards = "../" * 20 + str(outside)
    escapes = layer(
        entry(f"{upwards}/by-dots", b"x"),
        entry(f"{outside}/by-root", b"x"),
        symlink("absolute", str(outside)),
        symlink("relative", upwards),
        symlink("file", f"{outside}/precious"),
        entry("absolute/by-link", b"x"),
        entry("relative/.wh.precious"),
        entry("relative/.wh..wh..opq"),
        entry("file", b"overwritten"),
    )
    with mounted(await images.open(registry.push("escapes", escapes), pins)) as root:
        inside = root / outside.relative_to("/")
        assert {path.name for path in inside.iterdir()} == {"by-dots", "by-root", "by-link"}
    with pytest.raises(InvalidRequest, match="cannot unpack 'stolen': No such file"):
        await images.open(
            registry.push("steals", layer(hard_link("stolen", f"{upwards}/precious"))), pins
        )
    assert [path.read_text() for path in outside.iterdir()] == ["untouched"]


def with_bad_second_header():
    tar = bytearray(layer(entry("one"), entry("two")))
    tar[512] ^= 1
    return bytes(tar)


async def test_impossible_archives_are_refused_with_their_cause(images, registry, pins):
    cases = {
        "whiteout that names no file": layer(entry("a/.wh...")),
        "root must be a directory": layer(symlink(".", "/etc")),
        "File name too long": layer(entry("n" * 256)),
        "Not a directory|File exists": layer(entry("file"), entry("file/child")),
        "symbolic links|File exists": layer(symlink("loop", "loop"), entry("loop/child")),
        "cannot unpack 'owner'": layer(entry("owner", uid=1 << 40)),
        "not a tar archive": b"plain text " * 100,
        "bad checksum": with_bad_second_header(),
        "unexpected end of data": layer(entry("cut", b"x" * 5000))[:2000],
    }
    for cause, tar in cases.items():
        with pytest.raises(InvalidRequest, match=f"layer 1/1 .*({cause})"):
            await images.open(registry.push("impossible", tar), pins)


async def test_a_layer_cannot_pose_as_another(images, registry, mounted, pins):
    true, false = layer(entry("file", b"true")), layer(entry("file", b"false"))
    with pytest.raises(InvalidRequest, match="damaged: its digest is"):
        await images.open(registry.push("poses", false, diff_ids=[digest(true)]), pins)
    with mounted(await images.open(registry.push("honest", true), pins)) as root:
        assert (root / "file").read_bytes() == b"true"


async def test_an_archive_cannot_fill_the_host(open_images, registry, pins):
    claims_much = entry("huge", size=1 << 40)[0].tobuf()
    endless_padding = layer(entry("small")) + bytes(257 * MIB)
    async with open_images(max_image_size="256MiB") as images:
        for tar in (claims_much, endless_padding):
            with pytest.raises(TooLarge, match=r"over 256 MiB \(see max_image_size\)"):
                await images.open(registry.push("bomb", tar), pins)


async def test_the_disk_grows_for_bytes_and_for_inodes(images, registry, mounted, pins):
    many = layer(*(entry(f"many/{number}") for number in range(17_000)))
    large = layer(entry("large", bytes(400 * MIB) + b"end"), hard_link("link", "many/0"))
    name = registry.push("grows", many, large)
    with mounted(await images.open(name, pins)) as root:
        assert len(list((root / "many").iterdir())) == 17_000
        assert (root / "large").stat().st_size == 400 * MIB + 3
    with pytest.raises(InvalidRequest, match=r"needs a disk of at least \d+ MiB"):
        await images.open(name, pins, disk_size=300 * MIB)


async def test_sizes(images, registry, mounted, pins):
    name = registry.push("sizes", layer(entry("file")))
    assert (await images.open(name, pins)).disk.size == 10 * GIB
    exact = await images.open(name, pins, disk_size=777 * MIB)
    assert exact.disk.size == 777 * MIB
    with mounted(exact) as root:
        assert 740 * MIB < os.statvfs(root).f_blocks * 4096 < 777 * MIB
    with mounted(await images.open(name, pins, free_space=30 * GIB)) as root:
        assert 30 * GIB <= os.statvfs(root).f_bavail * 4096 < 32 * GIB
    with pytest.raises(TooLarge, match="max_image_size"):
        await images.open(name, pins, disk_size=1000 * GIB)
