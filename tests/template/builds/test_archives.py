"""The archive of a COPY step is read on the host, so nothing in it can be trusted."""

import io
import tarfile
from pathlib import PurePosixPath

import pytest

from aenv.errors import InvalidRequest
from aenv.template.builds.copy_archive import Placement, repack
from tests.template.images.registry import entry, folder, gzipped, hard_link, layer

PLACEMENT = Placement(PurePosixPath("src"), PurePosixPath("/app"), 7, 8, None)
WHOLE = layer(folder("src"), entry("src/a", bytes(range(256)) * 9000), hard_link("src/b", "src/a"))


def repacked(content):
    return b"".join(repack(io.BufferedReader(io.BytesIO(content)), PLACEMENT))


@pytest.mark.parametrize("content", [WHOLE, gzipped(WHOLE)], ids=["plain", "gzip"])
def test_entries_move_to_the_target(content):
    with tarfile.open(fileobj=io.BytesIO(repacked(content))) as archive:
        assert [(each.name, each.linkname, each.uid, each.gid) for each in archive] == [
            ("app/a", "", 7, 8),
            ("app/b", "app/a", 7, 8),
        ]
        assert archive.extractfile("app/a").read() == bytes(range(256)) * 9000


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (layer(entry("src/../../etc/passwd")), "is outside"),
        (layer(entry("/src/a")), "is outside"),
        (layer(hard_link("src/a", "etc/shadow")), "is outside"),
        (layer(entry("src/null", type=tarfile.CHRTYPE)), "is a device"),
        (layer(entry("src/" + "n" * (2 << 20))), "a header is too long"),
        (WHOLE[:100_000], "not a whole tar"),
        (gzipped(WHOLE)[:2000], "not a whole tar"),
        (b"some text", "not a whole tar"),
    ],
    ids=["up", "absolute", "link", "device", "header", "cut", "cut-gzip", "text"],
)
def test_a_bad_archive_is_refused(content, words):
    with pytest.raises(InvalidRequest, match=words):
        repacked(content)
