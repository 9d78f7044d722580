"""The table of scenarios: how each compares two releases, and what it needs of the host."""

from collections.abc import Awaitable, Callable
from typing import Literal, NamedTuple

from aenv.bench.context import BenchContext
from aenv.bench.rows import Row
from aenv.bench.scenarios import (
    blocks,
    capture,
    cluster,
    cold,
    cpu,
    diff,
    egress,
    faults,
    gossip,
    health,
    history,
    images,
    latency,
    leaks,
    listing,
    memory,
    rollouts,
    sleep,
    volumes,
)
from aenv.bench.sizing import Need
from aenv.config import GIB, MIB


class Scenario(NamedTuple):
    run: Callable[[BenchContext], Awaitable[list[Row]]]
    # A rough upper bound. Its guests are those of the default rounds, and shrink with fewer.
    need: Need = Need(guests=2, disk=GIB)
    # With `--against`, it runs for both releases in turns, or for one after the other. If it runs
    # once, it alternates between them by itself, or has nothing to compare.
    against: Literal["in turns", "in sequence", "once"] = "in turns"


_ROLLOUTS = Need(rollouts.ROLLOUTS, rollouts.HELD_MIB * MIB)
_FILLED_GUEST = Need(2, memory=512 * MIB, disk=4 * GIB)

SCENARIOS = {
    "cpu": Scenario(cpu.operations, Need(cpu.RESUMES), "once"),
    "workers": Scenario(cpu.with_workers, Need(cpu.WIDE_FORK, memory=GIB), "once"),
    "crowd": Scenario(cpu.in_a_crowd, Need(2, memory=2 * GIB), "once"),
    "create": Scenario(latency.create),
    "burst": Scenario(latency.burst, Need(32, disk=4 * GIB)),
    "cold": Scenario(cold.empty_cache),
    "pause": Scenario(latency.pause_and_resume),
    "fork": Scenario(latency.fork, Need(latency.FORKS, disk=GIB)),
    "stall": Scenario(capture.stall, Need(2, disk=8 * GIB)),
    "stall-in-use": Scenario(capture.stall_when_in_use, Need(2, memory=5 * GIB, disk=2 * GIB)),
    "stall-dirty": Scenario(capture.stall_when_dirty, Need(2, memory=GIB)),
    "stall-large": Scenario(capture.stall_when_large),
    "depth": Scenario(capture.depth),
    "stored": Scenario(capture.stored_size),
    "idle": Scenario(memory.idle_children, Need(memory.IDLE_CHILDREN)),
    "page-cache": Scenario(memory.shared_reads, Need(memory.READERS, memory.SHARED_MIB * MIB)),
    "density": Scenario(memory.overcommit, Need(memory.SANDBOXES, 32 * MIB, memory=GIB)),
    "resumed": Scenario(sleep.resumed, Need(sleep.GUESTS, memory=512 * MIB), "once"),
    "asleep": Scenario(sleep.asleep, _FILLED_GUEST, "once"),
    "wake": Scenario(sleep.wake, _FILLED_GUEST, "once"),
    "capture-asleep": Scenario(sleep.captures, _FILLED_GUEST, "once"),
    "rollouts": Scenario(rollouts.mean_memory, _ROLLOUTS, "once"),
    "small-cgroup": Scenario(rollouts.in_small_cgroup, _ROLLOUTS, "once"),
    "health": Scenario(health.health, Need(health.FORKS, disk=2 * GIB)),
    "list": Scenario(listing.listing),
    "paused": Scenario(listing.paused, against="once"),
    # It counts the links of the benchmark's namespace, where another release's would come and go.
    "leaks": Scenario(leaks.leaks, against="in sequence"),
    "transfers": Scenario(memory.transfers, Need(2, memory=3 * GIB, disk=2 * GIB)),
    "blocks": Scenario(blocks.throughput, Need(disk=2 * GIB), "once"),
    "team": Scenario(egress.team_create, against="once"),
    "egress": Scenario(egress.downloads, against="once"),
    "flood": Scenario(egress.flood, against="once"),
    "faults": Scenario(faults.faults, Need(memory=GIB, disk=6 * GIB), "once"),
    "rebuild": Scenario(images.rebuild),
    "stages": Scenario(images.last_step),
    "sharing": Scenario(images.sharing),
    "on-demand": Scenario(images.on_demand, Need(2, disk=10 * GIB)),
    "eviction": Scenario(images.eviction),
    "history": Scenario(history.command_cost, against="once"),
    "diff": Scenario(diff.ten_changes, Need(4, memory=GIB, disk=2 * GIB), "once"),
    "volumes": Scenario(
        volumes.costs, Need(volumes.READERS, volumes.SHARED_MIB * MIB, disk=12 * GIB), "once"
    ),
    "cluster": Scenario(cluster.cluster, Need(6, memory=2 * GIB, disk=4 * GIB)),
    "gossip": Scenario(gossip.scaling, Need(memory=GIB), "once"),
}
