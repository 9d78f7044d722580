"""An OCI or Docker archive, with its index, manifest and configuration, as `aenv pull` reads it."""

import os
from contextlib import suppress
from typing import Any

from aenv.cli.template.local_image import open_local
from aenv.errors import InvalidRequest, NotFound, TooLarge
from fuzz.inputs import with_tar_checksums


def _node(method: str, path: str, **options: Any) -> dict[str, int]:
    """Answer as a node that lacks every layer."""
    if method == "PUT":
        content = options["content"]
        size = len(content) if isinstance(content, bytes) else sum(map(len, content))
        assert size == int(options["headers"]["Content-Length"])
    return {"count": 0}


def check(data: bytes) -> None:
    with open(os.memfd_create("archive"), "wb", buffering=0) as file:
        file.write(with_tar_checksums(data))
        for transport in "oci-archive", "docker-archive":
            with (
                suppress(InvalidRequest, NotFound, TooLarge),
                open_local(f"{transport}:/proc/self/fd/{file.fileno()}") as image,
            ):
                image.push(_node)
