"""The unpacker's entry point: serves one `Request`, and reports on its standard output."""

import json
import os
import resource
import sys
from contextlib import closing
from pathlib import Path

from aenv.errors import AenvError, HostError, InvalidRequest
from aenv.template.images.unpacker.changes import Changes
from aenv.template.images.unpacker.disk import Disk
from aenv.template.images.unpacker.layer import Layer
from aenv.template.images.unpacker.request import Request

# A header can claim any length, and the name of every entry is remembered.
MAX_MEMORY = 2 << 30


def report(**fields: object) -> None:
    print(json.dumps(fields), flush=True)


def unpack(request: Request) -> int:
    with closing(Disk(request)) as disk:
        if request.diff_id:
            layer = Layer(sys.stdin.fileno(), request.max_size, lambda read: report(read=read))
            changes = Changes()
            for entry, content in layer.entries(request.diff_id):
                disk.make_room(entry.size)
                changes.apply(entry, content)
        disk.grow(request.min_size, request.min_free)
        if request.workdir:
            try:
                Path(os.path.realpath(request.workdir)).mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise InvalidRequest(f"WORKDIR {request.workdir!r}: {error.strerror}") from None
    return disk.size


def main() -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY, MAX_MEMORY))
    os.umask(0o022)
    # Inside the image, a late import would run the image's code.
    sys.meta_path.clear()
    try:
        report(size=unpack(Request(*json.loads(sys.argv[1]))))
    except AenvError as error:
        report(error=type(error).__name__, message=str(error))
    except MemoryError:
        report(error="TooLarge", message=f"its headers need over {MAX_MEMORY >> 20} MiB of memory")
    except OSError as error:
        report(error=HostError.__name__, message=f"cannot mount the image's disk: {error}")


if __name__ == "__main__":
    main()
