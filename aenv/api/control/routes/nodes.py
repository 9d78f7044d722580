"""Routes for nodes: health, load and draining."""

import os
from functools import partial
from importlib.metadata import version
from typing import NotRequired, cast

from typing_extensions import TypedDict

from aenv.api.control.access import ADMIN, OPEN
from aenv.api.control.operations import Reply, Routes
from aenv.api.control.services import Services
from aenv.config import MIB
from aenv.errors import NotFound, Unavailable
from aenv.sandbox.disk_pressure import State

routes = Routes()


class NodeInfo(TypedDict):
    nodeID: str
    version: str
    vmm: str
    vmmVersion: str
    cpuCount: int
    memoryMB: int
    availableMemoryMB: int
    sandboxCount: int
    maxSandboxes: int
    allocatedCPU: int
    allocatedMemoryMB: int
    spareVMMs: int
    commitsBehind: int
    cacheBytes: int
    fetchedBytes: int
    peerBytes: int
    storedBytes: int
    drained: bool
    # A node of an earlier release lacks these.
    diskState: NotRequired[State]
    diskMB: NotRequired[int]
    freeDiskMB: NotRequired[int]
    diskReserveMB: NotRequired[int]
    uncommittedMB: NotRequired[int]
    stalledDisks: NotRequired[int]
    workers: NotRequired[int]
    privateMemoryMB: NotRequired[int]
    sharedMemoryMB: NotRequired[int]
    asleepMemoryMB: NotRequired[int]
    sleepingCount: NotRequired[int]


class Drained(TypedDict):
    moved: dict[str, str]  # The node that each sandbox went to.
    stayed: dict[str, str]  # The reason why each did not.


@routes.route("GET", "/health", OPEN, 204)
async def health(services: Services) -> Reply[None]:
    """Answer 204 until the node stops. The header `X-Disk-State` is `ok`, `low` or `failing`."""
    if services.manager.admission.is_stopping:
        raise Unavailable("the node is stopping")
    # Not a failure: a probe would have the node restarted, or cut off from its sandboxes' users.
    return Reply(None, headers={"X-Disk-State": services.manager.host.disk_pressure.state})


@routes.route("GET", "/nodes", ADMIN, 200)
async def list_nodes(services: Services) -> Reply[list[NodeInfo]]:
    """List the nodes with their load, the one that was asked first."""
    answers, unreachable = await services.peers.ask_all("info")
    order = sorted(answers, key=lambda node_id: (node_id != services.manager.node_id, node_id))
    return Reply([answers[node_id] for node_id in order]).with_unreachable(unreachable)


@routes.route("GET", "/nodes/{node_id}", ADMIN, 200)
async def get_node(services: Services, node_id: str) -> NodeInfo:
    """Describe one node."""
    return cast(NodeInfo, await _call_node(services, node_id, "info"))


@routes.route("POST", "/nodes/{node_id}/drain", ADMIN, 200)
async def drain(services: Services, node_id: str) -> Drained:
    """Move a node's running sandboxes to others, and have it start no more."""
    return cast(Drained, await _call_node(services, node_id, "drain", drained=True))


@routes.route("DELETE", "/nodes/{node_id}/drain", ADMIN, 204)
async def undrain(services: Services, node_id: str) -> None:
    """Have a drained node take sandboxes again."""
    await _call_node(services, node_id, "drain", drained=False)


def register_peer_calls(services: Services) -> None:
    services.peers.provide("info", partial(_describe, services))


async def _call_node(services: Services, node_id: str, method: str, **arguments: object) -> object:
    peers = services.peers
    known = {peers.node_id, *peers.in_store, *(each.node_id for each in peers.heard())}
    if node_id not in known:
        raise NotFound(f"node {node_id!r} was not found")
    return await services.peers.call(node_id, method, **arguments)


async def _describe(services: Services) -> NodeInfo:
    manager = services.manager
    counts = await services.statistics()
    blocks = await (await manager.host.blocks.client()).statistics()
    disk = manager.host.disk_pressure
    budget, memory = disk.budget, manager.host.memory_pressure.reading
    return NodeInfo(
        nodeID=manager.node_id,
        version=version("aenv"),
        vmm=manager.host.driver.name,
        vmmVersion=manager.host.driver.version,
        cpuCount=len(os.sched_getaffinity(0)),
        memoryMB=memory.total // MIB,
        availableMemoryMB=memory.available // MIB,
        sandboxCount=counts.running,
        maxSandboxes=services.config.max_sandboxes,
        allocatedCPU=counts.promised_cpus,
        allocatedMemoryMB=counts.promised_memory // MIB,
        spareVMMs=counts.spare_vmms,
        commitsBehind=counts.commits_behind,
        cacheBytes=blocks["cache_bytes"],
        fetchedBytes=blocks["fetched_bytes"],
        peerBytes=blocks["peer_bytes"],
        storedBytes=blocks["stored_bytes"],
        drained=manager.admission.is_drained,
        diskState=disk.state,
        diskMB=budget.capacity.total // MIB,
        freeDiskMB=budget.capacity.free // MIB,
        diskReserveMB=budget.reserve // MIB,
        uncommittedMB=budget.usage.uncommitted // MIB,
        stalledDisks=disk.stalled_disks,
        workers=manager.shard.total,
        privateMemoryMB=counts.private_memory // MIB,
        sharedMemoryMB=counts.shared_memory(memory.mapped) // MIB,
        asleepMemoryMB=counts.asleep_memory // MIB,
        sleepingCount=counts.sleeping,
    )
