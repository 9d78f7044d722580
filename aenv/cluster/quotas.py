"""Holds each team to its quota, across workers and nodes, with no write to the store.

Every process counts what it runs. One node, chosen by a hash of the team, grants all of that team's
starts. It adds each grant to the counts that it last collected, and hears of no end. So its total
is never too low, and it collects the counts again before it refuses.
"""

import math
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any, NamedTuple

import trio

from aenv.cluster.peers import Peers
from aenv.cluster.placement import responsible_node
from aenv.config import MIB
from aenv.errors import QuotaExceeded, Unavailable, Unsupported
from aenv.ids import new_id
from aenv.sandbox.manager import SandboxManager
from aenv.sandbox.usage import NOTHING, Usage, total
from aenv.storage.records import Quota, Team

# Another node may have granted starts for a while, and only new counts show them.
COUNTS_TRUSTED_FOR = 2.0
COUNT_TIMEOUT, GRANT_TIMEOUT = 2.0, 10.0
MAX_COUNT_DELAY = 0.1

# How each limit reads in a refusal, and the size of its unit.
_LIMITS = {
    "sandboxes": ("running sandboxes (maxSandboxes)", 1),
    "cpus": ("CPUs (maxCPUs)", 1),
    "memory": ("MiB of memory (maxMemoryMB)", MIB),
    "builds": ("builds at once (maxBuilds)", 1),
}


class NodeCount(NamedTuple):
    by_team: dict[str, Usage]
    undecided: set[str]  # Claims that it had no answer to, and so did not count.


class _Ledger:
    """What the granting node knows of one team."""

    def __init__(self) -> None:
        self.lock = trio.Lock()
        self.total = NOTHING
        self.count_began_at = self.count_ended_at = self.next_count_at = -math.inf
        self._counts: dict[str, Usage] = {}  # By node.
        self._grants: dict[str, tuple[str, Usage]] = {}  # By claim, if no count has it yet.

    def grant(self, claim: str, node_id: str, usage: Usage) -> None:
        self._grants[claim] = node_id, usage
        self.total = self.total.plus(usage)

    def update(self, team: str, counts: dict[str, NodeCount], silent: list[str]) -> None:
        """Take new counts. A silent node keeps what it had, until it is given up for dead."""
        self._counts = {node_id: self._counts.get(node_id, NOTHING) for node_id in silent}
        self._counts |= {node_id: x.by_team.get(team, NOTHING) for node_id, x in counts.items()}
        self._grants = {
            claim: (node_id, usage)
            for claim, (node_id, usage) in self._grants.items()
            if node_id in silent or (node_id in counts and claim in counts[node_id].undecided)
        }
        granted = (usage for _, usage in self._grants.values())
        self.total = total([*self._counts.values(), *granted])


class Quotas:
    def __init__(
        self, manager: SandboxManager, peers: Peers, find_team: Callable[[str], Awaitable[Team]]
    ) -> None:
        self._manager = manager
        self._usage = manager.registry.usage
        self._peers = peers
        self._find_team = find_team
        self._undecided: set[str] = set()
        self._ledgers = defaultdict[str, _Ledger](_Ledger)
        manager.admission.claim_quota = self.claim
        peers.provide("count_usage", self._count_here)
        peers.provide("grant_quota", self._grant)

    @asynccontextmanager
    async def claim(self, team_id: str, name: str, usage: Usage) -> AsyncIterator[None]:
        """Count `name` as at least `usage` during the block, or raise `QuotaExceeded`."""
        team, before = await self._find_team(team_id), self._usage.of(name)
        more = usage.at_least(before).minus(before)
        if team.quota.has_limits and more != NOTHING:
            self._undecided.add(claim := new_id())
            try:
                await self._ask(team, claim, more)
            finally:
                self._undecided.remove(claim)
        with self._usage.claiming(name, team_id, usage):
            yield

    async def usage_of(self, teams: list[str]) -> tuple[dict[str, Usage], list[str]]:
        """Add up what these teams run in the cluster. Also returns the nodes that were silent."""
        counts, silent = await self._count(teams)
        by_node = [each.by_team for each in counts.values()]
        return {team: total(each.get(team, NOTHING) for each in by_node) for team in teams}, silent

    async def _count(self, teams: list[str]) -> tuple[dict[str, NodeCount], list[str]]:
        answers, silent = await self._peers.ask_all(
            "count_usage", timeout=COUNT_TIMEOUT, teams=teams
        )
        return {node_id: _add_up(each) for node_id, each in answers.items()}, silent

    async def _count_here(self, teams: list[str]) -> list[Any]:
        if self._manager.shard.number >= 0:  # What a stop suspended counts, once it is loaded.
            await self._manager.parked.wait_until_complete()
        totals = self._usage.totals
        return [[{x: list(totals[x]) for x in teams if x in totals}, list(self._undecided)]]

    async def _ask(self, team: Team, claim: str, usage: Usage) -> None:
        """Ask the granting node. If it does not answer, every node turns to the same next one."""
        peers = self._peers
        order: dict[str, object] = {
            "team": team.id,
            "name": team.name,
            "quota": team.quota.model_dump(),
        }
        order |= {"claim": claim, "node_id": peers.node_id, "usage": list(usage)}
        nodes = {peers.node_id, *(each.node_id for each in peers.heard())}
        while (node_id := responsible_node(team.id, nodes)) != peers.node_id:
            with trio.move_on_after(GRANT_TIMEOUT), suppress(Unavailable, Unsupported):
                await peers.call(node_id, "grant_quota", **order)
                return
            nodes.remove(node_id)
        await peers.call(node_id, "grant_quota", **order)

    async def _grant(
        self,
        team: str,
        name: str,
        quota: dict[str, Any],
        claim: str,
        node_id: str,
        usage: list[int],
    ) -> None:
        ledger, asked_at = self._ledgers[team], trio.current_time()
        limits, more = Quota.model_validate(quota), Usage(*usage)
        async with ledger.lock:
            is_old = ledger.count_ended_at < asked_at - COUNTS_TRUSTED_FOR
            # Refusals that come together share one count.
            if is_old or (
                ledger.count_began_at <= asked_at and _excess(limits, ledger.total, more)
            ):
                await self._count_again(team, ledger)
            if excess := _excess(limits, ledger.total, more):
                raise QuotaExceeded(f"team {name} would pass its quota of {excess}")
            ledger.grant(claim, node_id, more)

    async def _count_again(self, team: str, ledger: _Ledger) -> None:
        await trio.sleep_until(ledger.next_count_at)
        began = trio.current_time()
        ledger.update(team, *await self._count([team]))
        ended = trio.current_time()
        ledger.count_began_at, ledger.count_ended_at = began, ended
        # A team that keeps asking past its quota must not keep a large cluster counting.
        ledger.next_count_at = ended + min(ended - began, MAX_COUNT_DELAY)


def _add_up(processes: list[Any]) -> NodeCount:
    count = NodeCount({}, set())
    for by_team, undecided in processes:
        count.undecided.update(undecided)
        for team, usage in by_team.items():
            count.by_team[team] = count.by_team.get(team, NOTHING).plus(Usage(*usage))
    return count


def _excess(quota: Quota, used: Usage, more: Usage) -> str | None:
    """Describe the limit that `more` would pass, if there is one."""
    for kind, has, wants in zip(Usage._fields, used, more, strict=True):
        if wants and (limit := getattr(quota, kind)) is not None and has + wants > limit:
            what, unit = _LIMITS[kind]
            return (
                f"{limit // unit} {what}: it has {has // unit}, and asks for {wants // unit} more"
            )
    return None
