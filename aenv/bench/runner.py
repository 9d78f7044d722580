"""Starts a node and the bare VMM in namespaces of their own, and runs the scenarios."""

import logging
import os
import platform
import re
import subprocess
import tempfile
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path

import psutil
import trio

from aenv.bench.baseline import BareVmm
from aenv.bench.context import BenchContext
from aenv.bench.node import BenchNode, run_node
from aenv.bench.release import Release, install_release
from aenv.bench.report import Report
from aenv.bench.rows import Row, compare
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
from aenv.bench.waiting import in_turns
from aenv.config import GIB, Config
from aenv.errors import InvalidRequest
from aenv.sandbox.host import open_host
from aenv.tasks import gather
from aenv.vm import linux
from aenv.vm.isolation.child_processes import enter_private_mounts

SCENARIOS: dict[str, Callable[[BenchContext], Awaitable[list[Row]]]] = {
    "cpu": cpu.operations,
    "workers": cpu.with_workers,
    "crowd": cpu.in_a_crowd,
    "create": latency.create,
    "burst": latency.burst,
    "cold": cold.empty_cache,
    "pause": latency.pause_and_resume,
    "fork": latency.fork,
    "stall": capture.stall,
    "stall-in-use": capture.stall_when_in_use,
    "stall-dirty": capture.stall_when_dirty,
    "stall-large": capture.stall_when_large,
    "depth": capture.depth,
    "stored": capture.stored_size,
    "idle": memory.idle_children,
    "page-cache": memory.shared_reads,
    "density": memory.overcommit,
    "resumed": sleep.resumed,
    "asleep": sleep.asleep,
    "wake": sleep.wake,
    "capture-asleep": sleep.captures,
    "rollouts": rollouts.mean_memory,
    "small-cgroup": rollouts.in_small_cgroup,
    "health": health.health,
    "list": listing.listing,
    "paused": listing.paused,
    "leaks": leaks.leaks,
    "transfers": memory.transfers,
    "blocks": blocks.throughput,
    "team": egress.team_create,
    "egress": egress.downloads,
    "flood": egress.flood,
    "faults": faults.faults,
    "rebuild": images.rebuild,
    "stages": images.last_step,
    "sharing": images.sharing,
    "on-demand": images.on_demand,
    "eviction": images.eviction,
    "history": history.command_cost,
    "diff": diff.ten_changes,
    "volumes": volumes.costs,
    "cluster": cluster.cluster,
    "gossip": gossip.scaling,
}
# With `--against`, these alternate between the releases by themselves, or have nothing to compare.
RUN_ONCE = {"cpu", "workers", "crowd", "paused", "faults", "blocks", "gossip"}
RUN_ONCE |= {"resumed", "asleep", "wake", "capture-asleep", "rollouts", "small-cgroup"}
RUN_ONCE |= {"team", "egress", "flood", "history", "diff", "volumes"}
# This counts the links of the benchmark's namespace, where another release's would come and go.
NOT_IN_TURNS = {"leaks"}
LOG_TAIL_LINES = 20

log = logging.getLogger(__name__)


def run_bench(config: Config, only: Sequence[str], rounds: int, ref: str | None) -> Report:
    if unknown := set(only) - set(SCENARIOS):
        raise InvalidRequest(f"no scenario {min(unknown)!r}; there are {', '.join(SCENARIOS)}")
    against = install_release(ref) if ref else None
    enter_own_namespaces()
    # Beside the assets, so on the kind of disk that a node's home is on.
    with tempfile.TemporaryDirectory(prefix="bench-", dir=config.assets.parent) as folder:
        return trio.run(_run, config, Path(folder), only or list(SCENARIOS), rounds, against)


def enter_own_namespaces() -> None:
    """Leave only loopback, and drop the variables that would lead a client elsewhere."""
    for name in [x for x in os.environ if x.startswith("E2B_") or x.lower().endswith("_proxy")]:
        del os.environ[name]
    enter_private_mounts()
    linux.unshare("net")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)


async def _run(
    config: Config, folder: Path, names: Sequence[str], rounds: int, against: Release | None
) -> Report:
    unset = dict.fromkeys(["store", "cluster", "max_disk_rate", "max_network_rate"])
    config = config.model_copy(update={"home": folder, **unset})
    async with open_host(config, bounded=False) as host:
        log.info("booting the node's template and the bare VMM's")
        await trio.Path(folder / "plain").mkdir()
        bare = BareVmm(host.driver, host.slots, folder / "plain", host.assets.tools)
        base = await bare.make_template(host.assets.base, config.base_cpus, config.base_memory)
        in_outer_vm = "AENV_OUTER_VM" in os.environ
        vmm = f"{host.driver.name} {host.driver.version}" + " in an outer VM" * in_outer_vm
        report = Report(vmm, in_outer_vm or host.driver.name == "qemu", describe_hardware())
        environment = node_environment(config, host.driver.name)
        nodes: dict[str, BenchNode] = {}

        async def run_on(side: str, environment: Mapping[str, str], name: str) -> list[Row]:
            if side not in nodes:
                await trio.Path(folder / side).mkdir(exist_ok=True)
                start = run_node(folder / side / "node", environment)
                nodes[side] = await stack.enter_async_context(start)
            bench = BenchContext(nodes[side], bare, base, rounds, environment, host, against)
            return await SCENARIOS[name](bench)

        async def run_scenario(name: str) -> list[Row]:
            run_ours = partial(run_on, "ours", environment, name)
            if not against or name in RUN_ONCE:
                return await run_ours()
            runs = run_ours, partial(run_on, against.commit, against.environment(environment), name)
            ours, theirs = await (gather(runs, limit=1) if name in NOT_IN_TURNS else in_turns(runs))
            return ours + compare(ours, theirs, against.commit)

        async with AsyncExitStack() as stack:
            for name in names:
                await report.measure(name, partial(run_scenario, name))
                if name in report.failures:  # Whatever it left running ends with the node.
                    await trio.to_thread.run_sync(_print_log_tails, folder)
                    await stack.aclose()
                    nodes.clear()
        return report


def _print_log_tails(folder: Path) -> None:
    """Print the end of each log before it is deleted. Only they say why a sandbox ended."""
    for path in sorted(folder.rglob("*.log")):
        lines = path.read_text(errors="replace").splitlines()[-LOG_TAIL_LINES:]
        log.error("%s ends:\n%s", path.relative_to(folder), "\n".join(lines))


def node_environment(config: Config, vmm: str) -> dict[str, str]:
    """A node's environment: the operator's VM settings, but never their store, address or TLS."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("AENV_")}
    if "AENV_FIRECRACKER" in os.environ:
        kept["AENV_FIRECRACKER"] = os.environ["AENV_FIRECRACKER"]
    return kept | {
        "AENV_CONFIG": os.devnull,
        "AENV_ASSETS": str(config.assets),
        "AENV_VMM": vmm,
        "AENV_WORKERS": str(config.worker_count),
        "AENV_BASE_CPUS": str(config.base_cpus),
        "AENV_BASE_MEMORY": f"{config.base_memory}B",
    }


def describe_hardware() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    ram = psutil.virtual_memory().total / GIB
    cpus = f"{len(os.sched_getaffinity(0))} CPUs ({model[1] if model else platform.machine()})"
    return f"{cpus}, {ram:.0f} GiB, Linux {platform.release().split('-')[0]}"
