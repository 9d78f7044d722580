"""Tar archives for tests, sound and hostile."""

import io
import tarfile

MTIME = 1_600_000_000


def member(name, content=b"", **fields):
    entry = tarfile.TarInfo(name)
    for field, value in {"size": len(content), "mtime": MTIME, **fields}.items():
        setattr(entry, field, value)
    return entry, content


def folder(name, **fields):
    return member(name, type=tarfile.DIRTYPE, **{"mode": 0o755, **fields})


def symlink(name, target):
    return member(name, type=tarfile.SYMTYPE, linkname=target, mode=0o777)


def hard_link(name, source):
    return member(name, type=tarfile.LNKTYPE, linkname=source)


def archive_of(*members, form=tarfile.GNU_FORMAT):
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w", format=form) as archive:
        for entry, content in members:
            archive.addfile(entry, io.BytesIO(content))
    return packed.getvalue()


def contents_of(packed):
    """Map each name to what a copy must keep. All names of a hard-linked file look alike."""
    with tarfile.open(fileobj=io.BytesIO(packed)) as archive:
        return {
            each.name: (
                archive.extractfile(each).read() if each.isreg() or each.islnk() else each.linkname,
                each.isdir(),
                each.mode,
                each.mtime,
            )
            for each in archive
        }
