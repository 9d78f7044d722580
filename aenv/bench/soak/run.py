"""Runs a soak from start to end, in namespaces of its own."""

import logging
import random
import shutil
import tempfile
from collections.abc import Sequence
from contextlib import AsyncExitStack
from pathlib import Path

import trio

from aenv.bench.host_facts import describe_hardware
from aenv.bench.minio import find_minio, run_minio, store_url
from aenv.bench.runner import enter_own_namespaces, node_environment
from aenv.bench.soak import quota_user
from aenv.bench.soak.checker import RETRY_TIMEOUT, attempt
from aenv.bench.soak.client import Client
from aenv.bench.soak.cluster import FIRST_PORT, MIN_WORKERS, NODES, Cluster, Member
from aenv.bench.soak.faults import FAULTS, Injector
from aenv.bench.soak.outsider import Outsider
from aenv.bench.soak.quota_user import QuotaUser
from aenv.bench.soak.report import SoakReport
from aenv.bench.soak.store_relay import StoreRelay
from aenv.bench.soak.teams import make_key, make_team
from aenv.bench.soak.user import User
from aenv.bench.soak.volume_user import VolumeUser, make_origin
from aenv.bench.soak.witness import Witness
from aenv.config import Config
from aenv.errors import InvalidRequest
from aenv.tasks import first_error, gather
from aenv.teams import DEFAULT_TEAM
from aenv.vm import linux

TEAMS = DEFAULT_TEAM, "red", "blue"
GC_INTERVAL = 10.0
HOME_SIZE = "3g"  # Of a tmpfs, of which one at a time is full.

log = logging.getLogger(__name__)


def run_soak(config: Config, minutes: float, seed: int, faults: Sequence[str] = ()) -> SoakReport:
    """Soak under the named faults, or all. The nodes' logs are kept if anything goes wrong."""
    if unknown := set(faults) - set(FAULTS):
        raise InvalidRequest(f"no fault {min(unknown)!r}; there are {', '.join(FAULTS)}")
    enter_own_namespaces()
    report = SoakReport(minutes, seed, hardware=describe_hardware())
    logs = Path(tempfile.mkdtemp(prefix="aenv-soak-logs-"))
    log.info("the nodes' logs go to %s, which stays if there is a loss", logs)
    with tempfile.TemporaryDirectory(prefix="soak-", dir=config.assets.parent) as folder:
        trio.run(_run, config, Path(folder), logs, faults or list(FAULTS), report)
    if not report.losses:
        shutil.rmtree(logs)
    return report


async def _run(
    config: Config, folder: Path, logs: Path, faults: Sequence[str], report: SoakReport
) -> None:
    variables, minio = node_environment(config, config.vmm), None
    variables["AENV_WORKERS"] = str(max(MIN_WORKERS, config.worker_count))
    with first_error():
        async with AsyncExitStack() as stack:
            if program := find_minio():
                minio = await stack.enter_async_context(
                    run_minio(program, folder / "store", variables)
                )
                variables = minio.environment
            else:
                report.not_run = [name for name in faults if FAULTS[name].needs_s3]
            nursery, members = await stack.enter_async_context(trio.open_nursery()), []
            for number in range(NODES):
                (home := folder / f"node{number}").mkdir()
                linux.mount_tmpfs(home, f"size={HOME_SIZE},mode=0700")
                stack.callback(linux.unmount, home)
                store, relay = str(folder / "store"), None
                if minio:
                    relay = StoreRelay(minio.port, random.Random(f"{report.seed} {home.name}"))
                    await nursery.start(relay.run)
                    store = store_url(relay.port)
                members.append(
                    Member(home, FIRST_PORT + number, variables | {"AENV_STORE": store}, relay)
                )
            cluster = Cluster(members, logs, report, nursery)
            log.info("starting the nodes")
            await cluster.start_all()
            await _soak(cluster, [name for name in faults if name not in report.not_run])
            for relay in filter(None, (member.relay for member in members)):
                report.store_requests_throttled += relay.throttled
                report.store_requests_dropped += relay.dropped
            nursery.cancel_scope.cancel()


async def _soak(cluster: Cluster, faults: Sequence[str]) -> None:
    report = cluster.report
    admin = Client(cluster, "operator", random.Random(report.seed))
    node = (await admin.http("GET", "/nodes")).json()[0]
    report.vmm, report.workers = f"{node['vmm']} {node['vmmVersion']}", node["workers"]
    users, witness = await _make_users(cluster, admin)
    at_quota = QuotaUser(cluster, await make_key(admin, quota_user.TEAM, quota_user.QUOTA))
    await at_quota.check()
    log.info("soaking for %g minutes with seed %d", report.minutes, report.seed)
    until, done = trio.current_time() + 60 * report.minutes, trio.Event()
    report.injected.update({FAULTS[name].title: 0 for name in faults})

    async with trio.open_nursery() as nursery:
        nursery.start_soon(_collect_until, admin, cluster, done)
        nursery.start_soon(Outsider(cluster, [*users, witness]).run, done)
        for user in users:
            nursery.start_soon(user.run, done)
        injector = Injector(cluster, users, witness, at_quota)
        await (injector.run(faults, until) if faults else trio.sleep_until(until))
        done.set()
    await gather(user.clean_up for user in (*users, witness))
    await _require_empty(admin, cluster, [*users, witness, at_quota])


async def _make_users(cluster: Cluster, admin: Client) -> tuple[list[User], Witness]:
    """Make the users, each with a name that is part of the seed of its choices."""
    default, red, blue = [await make_team(cluster, admin, name) for name in TEAMS]
    origin = await make_origin(Client(cluster, "operator", random.Random(blue.name), blue.key))
    users = [User("actor0", cluster, default), User("actor1", cluster, red)]
    users.append(VolumeUser("volumes", cluster, blue, origin))
    return users, Witness("witness", cluster, blue, origin)


async def _collect_until(client: Client, cluster: Cluster, done: trio.Event) -> None:
    async def collect() -> None:
        (await client.http("POST", "/gc")).raise_for_status()

    while not done.is_set():
        await trio.sleep(GC_INTERVAL)
        await attempt("gc", collect, cluster)


async def _require_empty(
    admin: Client, cluster: Cluster, users: Sequence[User | QuotaUser]
) -> None:
    """Check that no VMM still runs a sandbox, and that none counts against a team."""
    left: list[str] = []
    with trio.move_on_after(RETRY_TIMEOUT):
        while True:
            # A node that was down during the last list may have held an untracked sandbox.
            await gather(user.kill_all for user in users)
            teams = (await admin.http("GET", "/teams")).raise_for_status().json()
            left = [f"a VMM of {x}" for node in cluster.nodes for x in node.vmms().values()]
            left += [f"usage of {x['name']}" for x in teams if x["usage"]["sandboxes"]]
            if not left:
                return
            await trio.sleep(1)
    cluster.report.record_loss(f"after all sandboxes were killed, there is {', '.join(left)}")
