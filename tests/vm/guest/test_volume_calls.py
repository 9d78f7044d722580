"""The agent's calls on volumes, in a real guest. A loop device stands in for the volume drive."""

import subprocess
from contextlib import AsyncExitStack

import pytest
import trio

from aenv.config import GIB, MIB
from aenv.errors import Conflict, InvalidRequest, NotFound
from aenv.vm.guest.volumes import Partition
from tests.support.harness import WAIT_TIMEOUT
from tests.vm.guest.empty_guest import TOOLS, booted
from tests.vm.guest.odd_calls import ROOT

pytestmark = [pytest.mark.vm, pytest.mark.slow]

DRIVE = "/dev/drive"
VOLUME = Partition(slot=0, offset=0, size=16 * MIB, path="/mnt/data", read_only=False)


async def shell(guest, script):
    done = await guest.run(["/.aenv/bin/sh", "-ec", script], env=TOOLS)
    assert done.exit_code == 0, done
    return done.stdout.decode().strip()


@pytest.fixture
async def guest(tmp_path):
    image = tmp_path / "volume"
    options = "-q", "-b4096", "-Jsize=4", "-Elazy_itable_init,nodiscard", "-O^resize_inode,meta_bg"
    await trio.run_process(["/sbin/mkfs.ext4", *options, image, "16M"], stdout=subprocess.DEVNULL)
    async with booted(tmp_path) as machine:
        async with machine.guest.files.writer("/dev/shm/drive", ROOT, "user.", {}) as writer:
            await writer.write(image.read_bytes())
        await shell(
            machine.guest,
            f"""modprobe loop; truncate -s 100G /dev/shm/drive; losetup -P /dev/loop0 /dev/shm/drive
            ln -s loop0 {DRIVE}; ln -s loop0p1 {DRIVE}1""",
        )
        yield machine.guest


async def test_a_mount_that_fails_says_why_and_leaves_its_slot_free(guest):
    await shell(guest, "touch /file; ln -s / /top")
    for partition, cause in [
        (VOLUME._replace(path="/file/data"), "at '/file/data': not a directory"),
        (VOLUME._replace(path="/top"), "is a link to '/'"),
        (VOLUME._replace(offset=GIB), "file system is damaged"),
    ]:
        with pytest.raises(InvalidRequest, match=cause):
            await guest.volumes.mount(DRIVE, [partition])
        assert "drive" not in await shell(guest, "cat /proc/mounts")
    with pytest.raises(Conflict, match="cannot open the volume"):
        async with guest.volumes.files(0).opened():
            pass
    await guest.volumes.mount(DRIVE, [VOLUME])
    assert "nosuid,nodev,noatime" in await shell(guest, "grep /mnt/data /proc/mounts")


async def test_content_calls_see_only_the_volume_whatever_the_guest_mounts(guest):
    await guest.volumes.mount(DRIVE, [VOLUME])
    await shell(
        guest,
        """cd /mnt/data; mkdir inner; echo own > inner/own; ln -s /proc proc; ln -s ../../.. up
        mount --bind /proc inner""",
    )
    for change in "true", "mount -t tmpfs over /mnt/data", "umount /mnt/data; umount -l /mnt/data":
        await shell(guest, change)
        async with guest.volumes.files(0).opened() as volume:
            assert (await volume.describe("/up/inner/own")).size == 4
            for path in "/inner/version", "/proc/version", "/up/dev":
                with pytest.raises((NotFound, InvalidRequest)):
                    await volume.describe(path)
    for _ in range(8):  # Every thread that was in the volume is back at the guest's root.
        async with guest.files.reader("/proc/version"):
            pass


async def test_a_reset_thaws_what_an_older_connection_froze_but_not_a_newer_freeze(guest):
    await guest.volumes.mount(DRIVE, [VOLUME])
    old, written = AsyncExitStack(), trio.Event()
    await old.enter_async_context(guest.volumes.frozen(0))
    await old.enter_async_context(guest.commands_frozen())

    async def write():
        await shell(guest, "touch /mnt/data/file")
        written.set()

    with trio.fail_after(WAIT_TIMEOUT):
        await guest.reset({})
        async with trio.open_nursery() as nursery, guest.volumes.frozen(0):
            assert await shell(guest, "echo thawed") == "thawed"
            nursery.start_soon(write)
            await shell(guest, "until grep -q '(touch) D' /proc/[0-9]*/stat; do sleep .1; done")
            assert not written.is_set()
    assert written.is_set()
    guest.close()
    await old.aclose()


async def test_frozen_commands_make_no_progress(guest):
    async def count():
        return (await guest.files.stat("/dev/shm/count", "")).size

    await shell(guest, ": > /dev/shm/count; while :; do echo; done >> /dev/shm/count 2>&1 &")
    async with guest.commands_frozen():
        before = await count()
        await trio.sleep(0.3)
        assert await count() == before
    with trio.fail_after(WAIT_TIMEOUT):
        while await count() == before:
            pass


async def test_growing_writes_no_inode_tables(guest):
    await guest.volumes.mount(DRIVE, [VOLUME])
    await guest.volumes.grow(DRIVE, VOLUME._replace(size=16 * GIB))
    assert int(await shell(guest, "df -m /mnt/data | awk 'END { print $2 }'")) > 15_000
    assert "noinit_itable" in await shell(guest, "grep /mnt/data /proc/mounts")
    sectors = await shell(guest, "sync; awk '{ print $7 }' /sys/block/loop0/stat")
    assert int(sectors) * 512 < 8 * MIB
