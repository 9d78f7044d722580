"""The course of a soak, in namespaces of its own."""

import logging
import random
import tempfile
from functools import partial
from pathlib import Path

import trio
from e2b import Sandbox

from aenv.bench.runner import describe_hardware, enter_own_namespaces, node_environment
from aenv.bench.soak import guest_probe
from aenv.bench.soak.checker import PATIENCE, attempt
from aenv.bench.soak.client import Client
from aenv.bench.soak.cluster import Cluster
from aenv.bench.soak.model import Saved
from aenv.bench.soak.report import SoakReport
from aenv.bench.soak.user import Actor
from aenv.config import Config
from aenv.tasks import first_error, gather

ACTORS = 2
COLLECT_EVERY = 10.0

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
            await _soak(cluster, report)
            nursery.cancel_scope.cancel()


async def _soak(cluster: Cluster, report: SoakReport) -> None:
    client = Client(cluster, "operator", random.Random(report.seed))
    node = (await client.http("GET", "/nodes")).json()[0]
    report.vmm = f"{node['vmm']} {node['vmmVersion']}"
    template, saved = await _make_template(client)
    log.info("soaking for %g minutes with seed %d", report.minutes, report.seed)
    until = trio.current_time() + 60 * report.minutes
    actors = [Actor(f"actor{n}", cluster, report, template, saved) for n in range(ACTORS)]
    await gather(
        [
            partial(cluster.keep_killing, random.Random(f"{report.seed} kills"), until),
            partial(_keep_collecting, client, cluster, report, until),
            *(partial(actor.run, until) for actor in actors),
        ]
    )
    await _require_empty(client, cluster, report)


async def _make_template(client: Client) -> tuple[str, Saved]:
    sandbox_id = await client.create(None)
    contents = await client.inside(sandbox_id, guest_probe.install)
    snapshot = await client.sdk(Sandbox.create_snapshot, sandbox_id)
    await client.sdk(Sandbox.kill, sandbox_id)
    return snapshot.snapshot_id, Saved(None, contents)


async def _keep_collecting(
    client: Client, cluster: Cluster, report: SoakReport, until: float
) -> None:
    async def collect() -> None:
        (await client.http("POST", "/gc")).raise_for_status()

    while trio.current_time() + COLLECT_EVERY < until:
        await trio.sleep(COLLECT_EVERY)
        await attempt("gc", collect, cluster, report)


async def _require_empty(client: Client, cluster: Cluster, report: SoakReport) -> None:
    """Every sandbox has been killed, so no VMM may still run one."""
    with trio.move_on_after(PATIENCE):
        while left := [each for node in cluster.nodes for each in node.vmms().values()]:
            # A node that was away during the last list may have held a stray.
            for actor in range(ACTORS):
                await client.http("DELETE", f"/sandboxes?metadata=client%3Dactor{actor}")
            await trio.sleep(1)
        return
    report.note_loss(f"VMMs outlive these sandboxes: {' '.join(left)}")
