"""Runs a soak from start to end, in namespaces of its own."""

import logging
import random
import tempfile
from functools import partial
from pathlib import Path

import trio
from e2b import Sandbox

from aenv.bench.runner import describe_hardware, enter_own_namespaces, node_environment
from aenv.bench.soak import guest_probe
from aenv.bench.soak.checker import RETRY_TIMEOUT, attempt
from aenv.bench.soak.client import Client
from aenv.bench.soak.cluster import Cluster
from aenv.bench.soak.model import SavedSnapshot
from aenv.bench.soak.report import SoakReport
from aenv.bench.soak.user import User
from aenv.config import Config
from aenv.tasks import first_error, gather

USERS = "actor0", "actor1"  # A name is part of the seed of that user's choices.
GC_INTERVAL = 10.0

log = logging.getLogger(__name__)


def run_soak(config: Config, minutes: float, seed: int) -> SoakReport:
    enter_own_namespaces()
    report = SoakReport(minutes, seed, hardware=describe_hardware())
    with tempfile.TemporaryDirectory(prefix="soak-", dir=config.assets.parent) as folder:
        trio.run(_run, config, Path(folder), report)
    return report


async def _run(config: Config, folder: Path, report: SoakReport) -> None:
    with first_error():
        async with trio.open_nursery() as nursery:
            cluster = Cluster(folder, node_environment(config, config.vmm), report, nursery)
            log.info("starting the nodes")
            await cluster.start()
            await _soak(cluster)
            nursery.cancel_scope.cancel()


async def _soak(cluster: Cluster) -> None:
    report = cluster.report
    client = Client(cluster, "operator", random.Random(report.seed))
    node = (await client.http("GET", "/nodes")).json()[0]
    report.vmm = f"{node['vmm']} {node['vmmVersion']}"
    template, saved = await _make_template(client)
    log.info("soaking for %g minutes with seed %d", report.minutes, report.seed)
    until = trio.current_time() + 60 * report.minutes
    users = [User(name, cluster, template, saved) for name in USERS]
    await gather(
        [
            partial(cluster.kill_nodes_until, random.Random(f"{report.seed} kills"), until),
            partial(_collect_until, client, cluster, until),
            *(partial(user.run, until) for user in users),
        ]
    )
    await _require_empty(client, cluster)


async def _make_template(client: Client) -> tuple[str, SavedSnapshot]:
    sandbox_id = await client.create(None)
    contents = await client.connect(sandbox_id, guest_probe.install)
    snapshot = await client.sdk(Sandbox.create_snapshot, sandbox_id)
    await client.sdk(Sandbox.kill, sandbox_id)
    return snapshot.snapshot_id, SavedSnapshot(None, contents)


async def _collect_until(client: Client, cluster: Cluster, until: float) -> None:
    async def collect() -> None:
        (await client.http("POST", "/gc")).raise_for_status()

    while trio.current_time() + GC_INTERVAL < until:
        await trio.sleep(GC_INTERVAL)
        await attempt("gc", collect, cluster)


async def _require_empty(client: Client, cluster: Cluster) -> None:
    """Check that no VMM still runs a sandbox, now that all have been killed."""
    with trio.move_on_after(RETRY_TIMEOUT):
        while left := [each for node in cluster.nodes for each in node.vmms().values()]:
            # A node that was down during the last list may have held an untracked sandbox.
            for name in USERS:
                await client.http("DELETE", f"/sandboxes?metadata=client%3D{name}")
            await trio.sleep(1)
        return
    cluster.report.record_loss(f"VMMs outlive these sandboxes: {' '.join(left)}")
