"""A layer of an image, unpacked as the unpacker does it: as root, and inside a chroot."""

import os
from contextlib import suppress

from aenv.errors import InvalidRequest, TooLarge
from aenv.template.images.formats import digest_of
from aenv.template.images.unpacker.changes import Changes
from aenv.template.images.unpacker.layer import Layer
from fuzz.empty_root import ROOT_SIZE, in_empty_root
from fuzz.inputs import with_tar_checksums


def check(data: bytes) -> None:
    blob = with_tar_checksums(data)
    with open(os.memfd_create("layer"), "w+b", buffering=0) as pipe:
        pipe.write(blob)
        pipe.seek(0)
        with in_empty_root(), suppress(InvalidRequest, TooLarge):
            changes, layer = Changes(), Layer(pipe.fileno(), ROOT_SIZE, lambda _: None)
            for entry, content in layer.entries(digest_of(blob)):
                if entry.size > ROOT_SIZE:  # As the disk would say, when asked for room.
                    return
                changes.apply(entry, content)
