"""The reader of uploaded archives, in pieces of any size and with any damage."""

import random
import tarfile

import pytest

from aenv.api.control.volume_content.tar_reader import MAX_HEADERS_SIZE, TarReader
from aenv.errors import InvalidRequest
from tests.volumes.archives import archive_of, folder, member, symlink

LONG = "/".join(["é" * 100] * 20)
MEMBERS = [
    folder("a"),
    member("a/empty"),
    member(LONG, b"x" * 512),
    symlink("caf\udce9", LONG),
    member("large", random.Random(0).randbytes(3 * MAX_HEADERS_SIZE + 1)),
]


async def read_all(packed, piece_size=1 << 16):
    pieces = (packed[at : at + piece_size] for at in range(0, len(packed), piece_size))

    async def read():
        return next(pieces, b"")

    archive, found = TarReader(read), []
    while entry := await archive.next_entry():
        content = bytearray()
        while chunk := await archive.read():
            content += chunk
        found.append((entry.name, entry.linkname, content))
    return found


@pytest.mark.parametrize("form", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
@pytest.mark.parametrize("piece_size", [7, 512, 1 << 20])
async def test_it_reads_what_tarfile_wrote(form, piece_size):
    found = await read_all(archive_of(*MEMBERS, form=form), piece_size)
    assert found == [(entry.name, entry.linkname, content) for entry, content in MEMBERS]


async def test_an_archive_that_is_cut_anywhere_is_refused():
    packed = archive_of(*MEMBERS)
    for size in range(0, len(packed.rstrip(b"\0")) + tarfile.BLOCKSIZE, 256):
        with pytest.raises(InvalidRequest, match=r"cut short|damaged"):
            await read_all(packed[:size])


@pytest.mark.parametrize(
    ("packed", "cause"),
    [
        (archive_of(member("x" * MAX_HEADERS_SIZE)), "over 32768 bytes"),
        (archive_of(member("x" * MAX_HEADERS_SIZE), form=tarfile.PAX_FORMAT), "over 32768 bytes"),
        (member("x", type=tarfile.XHDTYPE, size=1 << 40)[0].tobuf(tarfile.GNU_FORMAT), "over"),
        (member("x", size=-512)[0].tobuf(tarfile.GNU_FORMAT), "impossible size"),
        (archive_of(member("x", type=tarfile.GNUTYPE_SPARSE)), "is sparse"),
        (archive_of(member("a")) + archive_of(member("b")), "goes on after its end"),
        (b"text" * 1000, "not a plain tar archive"),
    ],
)
async def test_a_hostile_archive_is_refused(packed, cause):
    with pytest.raises(InvalidRequest, match=cause):
        await read_all(packed)
