"""Spread a fork over a cluster, kill a node, and resume its paused sandbox on another.

`scripts/demo --cluster` runs this. Its arguments are NODE_ID=PID for each node that it may kill.
"""

import os
import signal
import sys
import time
from contextlib import ExitStack
from typing import Any

import httpx
from fork_rollouts import count, report, start_counter, step

from aenv.client import Sandbox

# For what an operator sees: the nodes, and which of them runs a sandbox.
api = httpx.Client(
    base_url=os.environ["E2B_API_URL"], headers={"X-API-Key": os.environ["E2B_API_KEY"]}, timeout=60
)


def describe(sandbox: Sandbox) -> dict[str, Any]:
    return api.get(f"/sandboxes/{sandbox.sandbox_id}").json()


def main(exits: ExitStack) -> None:
    pids = dict(argument.split("=") for argument in sys.argv[1:])
    with step("create a sandbox, and start a counter in its memory"):
        source = exits.enter_context(Sandbox.create())
        start_counter(source)
    report(f"on node {describe(source)['nodeID']}; its counter says {count(source)}")

    with step("fork it 5 ways"):
        children = exits.enter_context(source.group(5))
    on_node: dict[str, list[Sandbox]] = {}
    for child in children:
        on_node.setdefault(node := describe(child)["nodeID"], []).append(child)
        report(f"{child.sandbox_id} on node {node}; its counter says {count(child)}")

    target = max(pids, key=lambda node: len(on_node.get(node, ())))
    paused, running, *_ = on_node[target]
    with step(f"pause {paused.sandbox_id}, then kill -9 its node {target}"):
        paused.pause()
        os.kill(int(pids[target]), signal.SIGKILL)
    with step("resume it"):
        paused.connect()
    report(f"now on node {describe(paused)['nodeID']}; its counter says {count(paused)}")

    with step(f"wait until {running.sandbox_id}, which was running there, is reported"):
        while target in api.get("/nodes").headers.get("X-Unreachable-Nodes", ""):
            time.sleep(1)
    info = describe(running)
    report(f"{info['endReason']}; its last snapshot is {info['lastSnapshotID']}")

    with step("kill the rest"):
        exits.close()


if __name__ == "__main__":
    with ExitStack() as exits:
        main(exits)
