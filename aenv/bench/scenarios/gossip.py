"""Simulates gossip at sizes that no host could run, with its real code and messages in memory."""

import math
import random
from collections.abc import Callable

import trio
import trio.testing

from aenv.api.credentials import REFRESH_INTERVAL
from aenv.bench.context import BenchContext
from aenv.bench.rows import Row, Series
from aenv.cluster.failover import SWEEP_INTERVAL
from aenv.cluster.membership import RENEW_INTERVAL
from aenv.config import KIB
from aenv.ids import NODE_ID_LENGTH
from aenv.p2p.gossip.partners import LIST_INTERVAL, Partners
from aenv.p2p.gossip.protocol import ANSWER, DIGEST, NEWS, Advert, Gossip, Load
from aenv.p2p.mesh import ROUND_INTERVAL
from aenv.p2p.transport.address_book import AddressBook
from aenv.storage.node_state import REWRITE_INTERVAL
from aenv.storage.records import Contact

SIZES = 10, 100, 1000
ADVERTISERS = 10
MAX_ROUNDS = 60
KEYS_PER_PAGE = 1000
# Beside gossip's, an idle node writes its lease and node state, lists those, and reads the keys.
STEADY_REQUESTS = RENEW_INTERVAL, REWRITE_INTERVAL, SWEEP_INTERVAL, REFRESH_INTERVAL
LOAD = Load(running=200, capacity=1000, cpus=64, accepting=True)


class SimulatedNode:
    def __init__(self, node_id: str, leases: list[str]) -> None:
        self.gossip = Gossip(node_id)
        self.gossip.advertise(Advert(LOAD, [node_id]))
        self.partners = Partners(node_id)
        self.partners.update_leases(leases)
        self.address_book = AddressBook(self._read_lease)
        self.sent_bytes = 0
        self.store_requests = 0.0

    async def _read_lease(self, node_id: str) -> Contact:
        self.store_requests += 1
        return Contact(peer_id=node_id, address="")


class Simulation:
    """A cluster whose nodes gossip one after another, as their unaligned timers would make them."""

    def __init__(self, size: int, seed: int = 0) -> None:
        self.random = random.Random(seed)
        self.ids = [
            f"{number:0{NODE_ID_LENGTH}}" for number in self.random.sample(range(10**5), size)
        ]
        self.nodes = {node_id: SimulatedNode(node_id, self.ids) for node_id in self.ids}
        self.delivers: Callable[[str, str], bool] = lambda sender, receiver: True

    def run_round(self) -> None:
        for node_id, node in self.nodes.items():
            node.gossip.next_round()
            for other in node.partners.next_round(node.gossip.heard()):
                if other in self.nodes:
                    self._exchange(node_id, other)

    def rounds_until(self, is_done: Callable[[], bool]) -> int:
        for rounds in range(MAX_ROUNDS):
            if is_done():
                return rounds
            self.run_round()
        return MAX_ROUNDS

    def has_converged(self) -> bool:
        return all(
            node.gossip.heard().keys() == self.nodes.keys() - {node_id}
            for node_id, node in self.nodes.items()
        )

    def fraction_that_knows(self, node_id: str, layer_id: str) -> float:
        reports = (node.gossip.report_of(node_id) for node in self.nodes.values())
        return sum(each.holds(layer_id) for each in reports if each) / len(self.nodes)

    async def count_store_requests(self) -> None:
        """Count in a stable cluster, between two listings of the leases. Needs a mock clock."""
        heard = {node_id: frozenset(node.gossip.heard()) for node_id, node in self.nodes.items()}
        for _ in range(LIST_INTERVAL):
            await trio.sleep(ROUND_INTERVAL)
            for node_id, node in self.nodes.items():
                for other in node.partners.next_round(heard[node_id]):
                    await node.address_book.find(other)
                    await self.nodes[other].address_book.is_authorized(node_id, node_id)
                pages = math.ceil(len(self.ids) / KEYS_PER_PAGE) * node.partners.needs_listing
                node.store_requests += pages + sum(
                    ROUND_INTERVAL / interval for interval in STEADY_REQUESTS
                )

    def _exchange(self, caller_id: str, callee_id: str) -> None:
        caller, callee = self.nodes[caller_id], self.nodes[callee_id]
        digest = caller.gossip.digest()
        caller.sent_bytes += len(DIGEST.encode(digest))
        if not self.delivers(caller_id, callee_id):
            return
        answer = callee.gossip.answer(caller_id, digest)
        callee.sent_bytes += len(ANSWER.encode(answer))
        if not self.delivers(callee_id, caller_id):
            return
        news = caller.gossip.conclude(answer)
        caller.sent_bytes += len(NEWS.encode(news))
        if self.delivers(caller_id, callee_id):
            callee.gossip.learn(news)


def simulate(size: int) -> list[Row]:
    cluster = Simulation(size)
    cluster.rounds_until(cluster.has_converged)
    waiting = cluster.random.sample(cluster.ids, ADVERTISERS)
    for node_id in waiting:
        cluster.nodes[node_id].gossip.advertise(Advert(LOAD, [node_id, "new"]))
    for node in cluster.nodes.values():
        node.sent_bytes = 0

    spread, rounds = Series("aenv"), 0
    while waiting:
        cluster.run_round()
        rounds += 1
        for node_id in list(waiting):
            if rounds == MAX_ROUNDS or cluster.fraction_that_knows(node_id, "new") >= 0.99:
                spread.samples.append(rounds)
                waiting.remove(node_id)
    trio.run(cluster.count_store_requests, clock=trio.testing.MockClock(autojump_threshold=0))

    nodes, name = cluster.nodes.values(), f"Gossip, {size:,} simulated nodes"
    sent = [node.sent_bytes / KIB / (rounds * ROUND_INTERVAL) for node in nodes]
    requests = [node.store_requests * 60 / (LIST_INTERVAL * ROUND_INTERVAL) for node in nodes]
    return [
        Row(f"{name}: rounds for an advert to reach 99%", "count", spread, at_most=10),
        Row(f"{name}: KiB sent per node and second", "count", Series("aenv", sent)),
        Row(f"{name}: store requests per node and minute", "count", Series("aenv", requests)),
    ]


async def scaling(bench: BenchContext) -> list[Row]:
    return [row for size in SIZES for row in await trio.to_thread.run_sync(simulate, size)]
