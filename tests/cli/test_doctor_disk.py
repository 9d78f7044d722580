from functools import partial

import pytest

from aenv.cli.doctor import disk
from aenv.cli.doctor.findings import run_check
from aenv.config import Config
from tests.support.mounts import remount, tmpfs_on


@pytest.mark.parametrize(
    ("options", "settings", "status", "words"),
    [
        ("size=20g", {}, "ok", "19456 MiB is spare, above a reserve of 1024 MiB"),
        ("size=180m", {}, "warning", "about 76 MiB"),
        ("size=20g", {"disk_reserve": "20GiB"}, "failed", "disk_reserve"),
        ("size=20g,nr_inodes=10", {}, "failed", "inodes"),
        ("ro", {}, "failed", "takes no writes: Read-only"),
    ],
)
def test_it_says_what_the_home_has_room_for(tmp_path, options, settings, status, words):
    with tmpfs_on(tmp_path, "size=20g,nr_inodes=100000"):
        for number in range(9):
            (tmp_path / str(number)).touch()
        remount(tmp_path, options)
        finding = run_check("disk", partial(disk.check, Config(home=tmp_path / "new", **settings)))
    assert finding.status == status
    assert words in finding.message
