"""`GET /metrics`: this node's metrics, for Prometheus."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version
from typing import get_args

import trio
from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, InfoMetricFamily, Metric

from aenv.api.control.services import Services
from aenv.api.credentials import Caller
from aenv.errors import Unavailable
from aenv.sandbox.disk_pressure import State
from aenv.sandbox.statistics import Statistics
from aenv.sandbox.usage import NOTHING, Usage
from aenv.storage.records import Team

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
BLOCK_SERVER_TIMEOUT, STORE_TIMEOUT = 2.0, 1.0

Gauge, Counter = GaugeMetricFamily, CounterMetricFamily


async def render(services: Services, caller: Caller) -> bytes:
    """The administrator gets all of them, and a team only its own usage and quota."""
    collectors, statistics = CollectorRegistry(), await services.statistics()
    teams = list(services.credentials.teams.values()) if caller.is_admin else [caller.team]
    stored: Mapping[str, int] | None = None
    with trio.move_on_after(STORE_TIMEOUT), suppress(Unavailable):
        stored = await services.volume_usage.by_team(None if caller.is_admin else caller.team.id)
    collectors.register(_TeamCollector(teams, statistics.usage.by_team, stored))
    if not caller.is_admin:
        return generate_latest(collectors)
    blocks: Mapping[str, int] = {}
    # The other metrics matter most when the block server is in trouble.
    with trio.move_on_after(BLOCK_SERVER_TIMEOUT), suppress(Unavailable):
        blocks = await (await services.manager.host.blocks.client()).statistics()
    ProcessCollector(registry=collectors)
    collectors.register(_NodeCollector(services, blocks, statistics))
    return generate_latest(collectors)


@dataclass(eq=False)
class _TeamCollector:
    teams: list[Team]
    usage: Mapping[str, Usage]
    stored: Mapping[str, int] | None  # None if the store did not answer.

    def collect(self) -> Iterator[Metric]:
        labels = ["team", "resource"]
        used = Gauge("aenv_team_usage", "What a team runs on this node.", labels=labels)
        quota = Gauge("aenv_team_quota", "The most that it may have in the cluster.", labels=labels)
        stored = Gauge("aenv_team_storage_bytes", "What its volumes take.", labels=["team"])
        for team in self.teams:
            for kind, amount in self.usage.get(team.id, NOTHING)._asdict().items():
                values = [team.name, "memory_bytes" if kind == "memory" else kind]
                used.add_metric(values, amount)
                if (limit := getattr(team.quota, kind)) is not None:
                    quota.add_metric(values, limit)
            if team.quota.storage is not None:
                quota.add_metric([team.name, "storage_bytes"], team.quota.storage)
            if self.stored is not None:
                stored.add_metric([team.name], self.stored.get(team.id, 0))
        yield from (used, quota, stored)


@dataclass(eq=False)
class _NodeCollector:
    services: Services
    blocks: Mapping[str, int]
    counts: Statistics

    def collect(self) -> Iterator[Metric]:
        yield from self._node()
        yield from self._memory()
        yield from self._disk()
        if self.blocks:
            yield from self._storage()
        yield from self.counts.totals.families

    def _node(self) -> Iterator[Metric]:
        manager = self.services.manager
        counts, driver = self.counts, manager.host.driver
        identity = {"node": manager.node_id, "version": version("aenv")}
        identity |= {"vmm": driver.name, "vmm_version": driver.version}
        yield InfoMetricFamily("aenv_node", "What this node is.", identity)
        states = {"starting": counts.starting, "running": counts.running, "paused": counts.paused}
        yield _family("state", states, Gauge, "sandboxes", "Sandboxes of this node.")
        yield Gauge("aenv_max_sandboxes", "How many may run at once.", manager.admission.capacity)
        yield Gauge("aenv_workers", "Processes that share its sandboxes.", manager.shard.total)
        queued = counts.queued
        yield Gauge("aenv_starts_queued", "Starts that wait for their turn or for room.", queued)
        yield Gauge("aenv_spare_vmms", "VMMs started ahead of need.", counts.spare_vmms)
        yield Gauge("aenv_stopped_vmms", "VMMs kept for a prompt resume.", counts.stopped_vmms)
        yield Gauge("aenv_peers", "Other nodes that it hears.", len(self.services.peers.heard()))
        yield Gauge("aenv_drained", "1 while it is drained.", manager.admission.is_drained)

    def _memory(self) -> Iterator[Metric]:
        manager = self.services.manager
        pressure, counts = manager.host.memory_pressure, self.counts
        total, available, *_ = pressure.reading
        promised = counts.promised_memory
        amounts = {"total": total, "available": available, "promised": promised}
        amounts |= {"reserve": pressure.reserve, "wake_reserve": pressure.room_for_wakes}
        amounts |= {"private": counts.private_memory, "asleep": counts.asleep_memory}
        amounts["shared"] = counts.shared_memory(pressure.reading.mapped)
        description = "The host's memory, and its guests'."
        yield _family("kind", amounts, Gauge, "memory_bytes", description)
        description = "RAM promised to running sandboxes, over all the memory that the host uses."
        yield Gauge("aenv_overcommit_ratio", description, promised / max(1, total - available))
        yield Gauge("aenv_sleeping_guests", "Running guests that are asleep.", counts.sleeping)
        yield Gauge("aenv_held_guests", "Guests that stand still for lack of memory.", counts.held)

    def _disk(self) -> Iterator[Metric]:
        pressure = self.services.manager.host.disk_pressure
        budget, state = pressure.budget, pressure.state
        capacity, usage = budget.capacity, budget.usage
        amounts = {"total": capacity.total, "free": capacity.free, "reserve": budget.reserve}
        amounts |= {"uncommitted": usage.uncommitted, "in_memory": usage.in_memory}
        amounts |= {"spare": budget.spare, "sleep": self.counts.sleep_file_bytes}
        yield _family("kind", amounts, Gauge, "disk_bytes", "The home's disk, and claims to it.")
        inodes = {"total": capacity.inodes, "free": capacity.free_inodes}
        yield _family("kind", inodes, Gauge, "disk_inodes", "The inodes of the home's disk.")
        states = {each: each == state for each in get_args(State)}
        yield _family("state", states, Gauge, "disk_state", "Starts are refused unless it is ok.")
        description = "Guests' disks that wait for room on the host's."
        yield Gauge("aenv_stalled_disks", description, pressure.stalled_disks)

    def _storage(self) -> Iterator[Metric]:
        blocks, queued = self.blocks, self.counts.commits_behind
        reads = {"hit": blocks["hits"], "miss": blocks["misses"]}
        description = "Reads of a frame. A miss had to wait for a peer or the store."
        yield _family("result", reads, Counter, "cache_reads", description)
        sources = {"cache": blocks["cache_read_bytes"], "peer": blocks["peer_bytes"]}
        sources["store"] = blocks["fetched_bytes"] - blocks["peer_bytes"]
        yield _family("source", sources, Counter, "read_bytes", "Compressed bytes of frames read.")
        targets = {"store": blocks["stored_bytes"], "peer": blocks["served_bytes"]}
        yield _family("target", targets, Counter, "sent_bytes", "Compressed bytes of layers sent.")
        yield Gauge("aenv_cache_bytes", "Size of the cache of frames.", blocks["cache_bytes"])
        description = "Time in which reads of sleeping pages waited for the disk."
        yield Counter("aenv_wake_seconds", description, blocks["wake_ms"] / 1000)
        yield Gauge("aenv_commits_behind", "Snapshots that wait for their commit.", queued)


def _family(
    label: str,
    values: Mapping[str, int],
    kind: type[GaugeMetricFamily] | type[CounterMetricFamily],
    name: str,
    description: str,
) -> Metric:
    family = kind(f"aenv_{name}", description, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family
