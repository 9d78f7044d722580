"""A node in its own process, for a test to stop or kill: `remote_node STORE HOST PORT`."""

import sys
import time
from pathlib import Path

import trio

from aenv.config import Address
from aenv.p2p.transport import endpoint
from aenv.storage.stores.directory import DirectoryStore
from tests.p2p.peers import member


async def freeze(seconds):
    time.sleep(seconds)  # noqa: ASYNC251
    return "thawed"


async def main(store, host, port):
    async with member(
        DirectoryStore(Path(store)), "remote", address=Address(host, int(port))
    ) as node:
        node.mesh.provide("freeze", freeze)
        node.mesh.provide("hang", trio.sleep_forever)
        print(node.transport.address.port, flush=True)
        await trio.sleep_forever()


if __name__ == "__main__":
    if "--unfiltered" in sys.argv:
        endpoint.confined = lambda bind: bind()
    trio.run(main, *sys.argv[1:4])
