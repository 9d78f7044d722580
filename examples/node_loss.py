"""Spread a fork over a cluster, kill a node, and resume its paused sandbox on another.

`scripts/demo --cluster` runs this. Its arguments are NODE_ID=PID for each node that it may kill.
"""

import os
import signal
import sys
import time

import httpx
from e2b import Sandbox
from grouped_rollouts import step

# Its count lives only in memory, so it shows that the process itself is what moves.
COUNTER = """
import itertools, socket

with socket.create_server(("127.0.0.1", 7000)) as server:
    print("listening", flush=True)
    for count in itertools.count(1):
        with server.accept()[0] as client:
            client.sendall(b"%d" % count)
"""

api = httpx.Client(
    base_url=os.environ["E2B_API_URL"], headers={"X-API-Key": os.environ["E2B_API_KEY"]}, timeout=60
)


def count(sandbox):
    return sandbox.commands.run("cat < /dev/tcp/127.0.0.1/7000").stdout


def describe(sandbox):
    return api.get(f"/sandboxes/{sandbox.sandbox_id}").json()


def main():
    pids = dict(argument.split("=") for argument in sys.argv[1:])
    with step("create a sandbox, and start a counter in its memory"):
        source = Sandbox.create(metadata={"demo": "node-loss"})
        source.files.write("counter.py", COUNTER)
        counter = source.commands.run("python counter.py", background=True, timeout=0)
        next(iter(counter))
        counter.disconnect()
    print(f"{'':12}on node {describe(source)['nodeID']}; its counter says {count(source)}")

    with step("fork it 5 ways"):
        children = source.fork(count=5)
    on_node = {}
    for child in children:
        on_node.setdefault(node := describe(child)["nodeID"], []).append(child)
        print(f"{'':12}{child.sandbox_id} on node {node}; its counter says {count(child)}")

    doomed = max(pids, key=lambda node: len(on_node.get(node, ())))
    paused, running, *_ = on_node[doomed]
    with step(f"pause {paused.sandbox_id}, then kill -9 its node {doomed}"):
        paused.pause()
        os.kill(int(pids[doomed]), signal.SIGKILL)
    with step("resume it"):
        paused.connect()
    print(f"{'':12}now on node {describe(paused)['nodeID']}; its counter says {count(paused)}")

    with step(f"wait until {running.sandbox_id}, which was running there, is reported"):
        while doomed in api.get("/nodes").headers.get("X-Unreachable-Nodes", ""):
            time.sleep(1)
    report = describe(running)
    print(f"{'':12}{report['endReason']}; its last snapshot is {report['lastSnapshotID']}")

    with step("kill the rest"):
        api.delete("/sandboxes", params={"metadata": "demo=node-loss"}).raise_for_status()


if __name__ == "__main__":
    main()
