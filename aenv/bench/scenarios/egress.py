"""What teams, quotas and the egress gateway cost."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from e2b import Sandbox

from aenv.bench import site
from aenv.bench.context import BenchContext
from aenv.bench.metered_node import metered_nodes
from aenv.bench.node import BenchNode
from aenv.bench.procfs import cpu_ms
from aenv.bench.rows import Row, Series, drop_warm_up
from aenv.config import MIB
from aenv.errors import HostError

CREATES, WARM_UP_CREATES = 48, 12
DOWNLOAD_MIB = 256
COMMANDS = 30  # In each round.
FLOODERS = 64
BUNDLE = "/etc/ssl/certs/ca-certificates.crt"

CLOSED = {"deny_out": ["0.0.0.0/0"]}
BY_ADDRESS = CLOSED | {"allow_out": [site.ADDRESS]}
BY_NAME = CLOSED | {"allow_out": [site.NAME], "dns_servers": [site.NAME_SERVER]}
BY_RULE: dict[str, Any] = {
    **BY_NAME,
    "rules": {site.NAME: [{"transform": {"headers": {"a": "b"}}}]},
}

# Each thread connects, asks for nothing and hangs up, as fast as it can.
FLOOD = f"""exec python3 -c '
import contextlib, socket, threading
def flood():
    while True:
        with contextlib.suppress(OSError), socket.create_connection(("{site.ADDRESS}", 80)) as s:
            s.sendall(b"GET /0 HTTP/1.1\\r\\nHost: {site.NAME}\\r\\n\\r\\n"), s.recv(99)
for _ in range({FLOODERS}):
    threading.Thread(target=flood).start()
print(flush=True)'"""


async def team_create(bench: BenchContext) -> list[Row]:
    rows = []
    for workers in 1, 2:
        environment = {**bench.environment, "AENV_WORKERS": str(workers)}
        async with metered_nodes(bench, dict.fromkeys(["team", "plain"], environment)) as sides:
            team, plain = sides
            await _join_team(team.node)
            for _ in range(bench.few_rounds):
                for side, network in (team, BY_NAME), (plain, None):
                    await _create_and_kill(side.node, bench.scaled(WARM_UP_CREATES), network)
                    async with side.measure("", count := bench.scaled(CREATES)):
                        await _create_and_kill(side.node, count, network)
        title = "CPU of a create and a kill with a team's key, a quota and an allow-list"
        title += f", with {workers} workers" * (workers > 1)
        rows.append(Row(title, "ms", team.total[""], plain.total[""], at_most=1.2))
    return rows


async def _join_team(node: BenchNode) -> None:
    """The quota is small, so that it is often counted again, as for a team that uses all of it."""
    await node.post("/teams", name="a", maxSandboxes=8)
    node.options["api_key"] = (await node.post("/api-keys", team="a"))["apiKey"]


async def _create_and_kill(node: BenchNode, count: int, network: object) -> None:
    for _ in range(count):
        await node.kill(await node.create(network=network))


@asynccontextmanager
async def _node_beside_site(bench: BenchContext) -> AsyncIterator[tuple[BenchNode, str]]:
    """Yield a node whose guests may reach the site, and the site's authority."""
    authority = bench.node.home.with_name("site.pem")
    settings = {"AENV_GUESTS_MAY_REACH": site.NETWORK, "AENV_EGRESS_CA_FILE": str(authority)}
    async with site.open_site(authority), bench.second_node("egress", (), **settings) as node:
        yield node, authority.read_text()


async def downloads(bench: BenchContext) -> list[Row]:
    size = bench.scaled(DOWNLOAD_MIB)
    ways = {"by address": BY_ADDRESS, "by name": BY_NAME, "through a header rule": BY_RULE}
    cases = [
        (way, x) for way in ways for x in ("https", "http") if x == "https" or "rule" not in way
    ]
    rates = {case: Series(case[0]) for case in cases}
    costs = {case: Series(case[0]) for case in cases}
    async with _node_beside_site(bench) as (node, authority):
        sandboxes = {way: await node.create(network=network) for way, network in ways.items()}
        for sandbox in sandboxes.values():
            await node.output(sandbox, f"echo '{authority}' | sudo tee -a {BUNDLE}")
        for _ in range(1 + bench.few_rounds):
            for way, scheme in cases:
                before = cpu_ms(node.workers())
                rates[way, scheme].samples.append(
                    await _download(node, sandboxes[way], scheme, size)
                )
                spent = cpu_ms(node.workers()) - before
                costs[way, scheme].samples.append(spent / size * 1e9 / MIB)
    drop_warm_up(*rates.values(), *costs.values())
    rows = []
    for way, scheme in (case for case in cases if case[0] != "by address"):
        title, target = f"{scheme.upper()} download {way}", 0.5 if way == "by name" else 0.2
        baseline = rates["by address", scheme]
        rows.append(Row(title, "MB/s", rates[way, scheme], baseline, at_least=target))
        rows.append(Row(f"{title}: the node's CPU for a GB", "ms", costs[way, scheme]))
    return rows


async def _download(node: BenchNode, sandbox: Sandbox, scheme: str, mebibytes: int) -> float:
    known = " ".join(f"--resolve {site.NAME}:{port}:{site.ADDRESS}" for port in (80, 443))
    report = "-w '%{size_download} %{time_starttransfer} %{time_total}'"
    command = f"curl -fsS -o /dev/null {known} {report} {scheme}://{site.NAME}/{mebibytes}"
    received, began, ended = map(float, (await node.output(sandbox, command)).split())
    if received != mebibytes * MIB:
        raise HostError(f"the download gave {received:.0f} bytes")
    return received / 1e6 / (ended - began)


async def flood(bench: BenchContext) -> list[Row]:
    """The same flood by address takes the same from the host, and nothing from the worker."""
    series = Series("through the gateway"), Series("the same by address")
    async with _node_beside_site(bench) as (node, _), node.sandbox() as neighbour:
        for _ in range(bench.few_rounds):
            for times, network in zip(series, (BY_NAME, BY_ADDRESS), strict=True):
                async with node.sandbox(network=network) as flooder:
                    await node.call(_start_flood, flooder)
                    for _ in range(bench.scaled(COMMANDS)):
                        await times.time(node.run(neighbour))
    return [Row("a command beside a guest's flood of connections", "ms", *series, at_most=1.2)]


def _start_flood(sandbox: Sandbox) -> None:
    flooding = sandbox.commands.run(FLOOD, background=True, timeout=0)
    next(iter(flooding))
    flooding.disconnect()
