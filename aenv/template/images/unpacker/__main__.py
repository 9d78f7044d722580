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
from aenv.template.images.unpacker.request import Order

# A header can claim any length, and the name of every entry is remembered.
MAX_MEMORY = 2 << 30


def report(**fields: object) -> None:
    print(json.dumps(fields), flush=True)


def carry_out(order: Order) -> int:
    with closing(Disk(order)) as disk:
        if order.diff_id:
            layer = Layer(sys.stdin.fileno(), order.max_size, lambda read: report(read=read))
            changes = Changes()
            for entry, content in layer.entries(order.diff_id):
                disk.make_room(entry.size)
                changes.apply(entry, content)
        disk.grow(order.min_size, order.min_free)
        if order.workdir:
            try:
                Path(os.path.realpath(order.workdir)).mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise InvalidRequest(f"WORKDIR {order.workdir!r}: {error.strerror}") from None
    return disk.size


def main() -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY, MAX_MEMORY))
    os.umask(0o022)
    # Inside the image, a late import would run the image's code.
    sys.meta_path.clear()
    try:
        report(size=carry_out(Order(*json.loads(sys.argv[1]))))
    except AenvError as error:
        report(error=type(error).__name__, message=str(error))
    except MemoryError:
        report(error="TooLarge", message=f"its headers need over {MAX_MEMORY >> 20} MiB of memory")
    except OSError as error:
        report(error=HostError.__name__, message=f"cannot mount the image's disk: {error}")


if __name__ == "__main__":
    main()
