"""The soak's faults. Each hits the witness's node, and returns whether it took effect."""

import logging
import random
import shutil
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import NamedTuple

import httpx
import trio

from aenv.bench.soak.checker import RETRY_TIMEOUT
from aenv.bench.soak.cluster import Cluster, Member
from aenv.bench.soak.full_disk import fill
from aenv.bench.soak.quota_user import QuotaUser
from aenv.bench.soak.store_relay import StoreRelay
from aenv.bench.soak.user import User
from aenv.bench.soak.witness import Witness
from aenv.cluster.membership import REVOKE_AFTER
from aenv.retry import MAX_RETRY_DELAY
from aenv.tasks import gather

# All in seconds.
QUIET_RANGE = 1.0, 6.0  # Between a recovery and the next fault.
# Mostly a node is back before its peers revoke its lease, and sometimes well after.
DOWNTIMES = 0.0, 0.0, 3.0, 2 * REVOKE_AFTER
STOPPED_TIMES = 0.0, 0.0, 10.0
OUTAGE_RANGE = 3.0, 20.0  # Less than the nodes' `stop_timeout`.
FULL_TIME = 20.0
NOTICE_TIME = 3.0  # For a node to see that its disk is full or has room, or a worker is back.
POLL_INTERVAL = 0.2
BACK_OFF_TIME = 2 * MAX_RETRY_DELAY

CACHE_LOSS_CHANCE = 0.25
THROTTLED_SHARES = 0.5, 1.0

log = logging.getLogger(__name__)


class Injector:
    def __init__(
        self, cluster: Cluster, users: Sequence[User], witness: Witness, quota_user: QuotaUser
    ) -> None:
        self._cluster = cluster
        self._report = cluster.report
        self._users = *users, witness
        self._witness = witness
        self._quota_user = quota_user
        self._rng = random.Random(f"{cluster.report.seed} faults")

    async def run(self, names: Sequence[str], until: float) -> None:
        """Inject the faults in shuffled rounds, so that each has its turn."""
        while True:
            for name in self._rng.sample(names, len(names)):
                due = trio.current_time() + self._rng.uniform(*QUIET_RANGE)
                await trio.sleep_until(min(due, until))
                if due >= until or not (worker := await self._witness.prepare()):
                    return
                victim = next(x for x in self._cluster.members if x.node_id == worker.node_id)
                await self._inject(name, victim)

    async def _inject(self, name: str, victim: Member) -> None:
        fault = FAULTS[name]
        log.info("%s: %s, which is %s", name, victim.home.name, victim.node_id)
        self._report.injected[fault.title] += 1
        with self._cluster.disturbed(fault.recovery_time):
            fired = await fault.inject(self, victim)
        self._report.faults[fault.title] += fired
        # Before the next fault, which could otherwise explain away what this one has lost.
        survivors = sum(await gather(user.check_all for user in self._users))
        self._report.survivors[fault.title] += survivors
        log.info("%s %s; %d sandboxes remain", name, "fired" if fired else "missed", survivors)
        await trio.sleep_until(self._cluster.healthy_from)
        await self._witness.check_recovery()
        await self._quota_user.check()

    async def kill(self, victim: Member) -> bool:
        await self._cluster.kill(victim)
        await trio.sleep(1 + self._rng.choice(DOWNTIMES))
        if self._rng.random() < CACHE_LOSS_CHANCE:
            self._report.faults["caches deleted"] += 1
            await trio.to_thread.run_sync(shutil.rmtree, victim.home / "cache", True)
        await self._cluster.start(victim)
        return True

    async def kill_worker(self, victim: Member) -> bool:
        was_killed = self._cluster.kill_worker(victim, self._witness.sandbox_id)
        return was_killed and await self._witness.wait_for_end()

    async def restart(self, victim: Member) -> bool:
        had_guests = bool(victim.node.vmms())
        await self._cluster.stop(victim)
        await trio.sleep(self._rng.choice(STOPPED_TIMES))
        await self._cluster.start(victim)
        return had_guests

    async def drain(self, victim: Member) -> bool:
        path, moved = f"/nodes/{victim.node_id}/drain", {}
        try:
            with ExitStack() as stack:
                for user in self._users:
                    stack.enter_context(user.expect_drain())
                moved = (await victim.node.api.post(path)).raise_for_status().json()["moved"]
            (await victim.node.api.delete(path)).raise_for_status()
        except httpx.HTTPError as error:
            self._report.record_loss(f"the drain of {victim.home.name} failed: {error!r}")
        return bool(moved)

    async def freeze(self, victim: Member) -> bool:
        """Suspend a node until its lease is revoked, and continue it with a `connect` waiting."""
        sandbox_id = self._witness.sandbox_id
        async with trio.open_nursery() as nursery:
            with self._cluster.frozen(victim):
                if is_revoked := await self._witness.wait_for_end():
                    nursery.start_soon(self._witness.ask_fenced, victim.node)
                    await trio.sleep(1)
        if is_revoked and not await _comes_true(lambda: not _runs(victim, sandbox_id)):
            self._report.record_loss(f"a fenced node still runs sandbox {sandbox_id}")
        return is_revoked

    async def fill_disk(self, victim: Member) -> bool:
        """Keep a home full while a guest writes to it, taking all that the node gives up."""
        filler, has_stalled = victim.home / "filler", False

        async def keep_full() -> None:
            nonlocal has_stalled
            while trio.current_time() < until:
                await trio.to_thread.run_sync(fill, filler)
                has_stalled = has_stalled or await _has_stalled_guest(victim)
                await trio.sleep(POLL_INTERVAL)
            filler.unlink()

        async def start_another() -> None:
            await trio.sleep(NOTICE_TIME)
            node_id = await self._witness.try_to_start(victim.node)
            if node_id == victim.node_id and trio.current_time() < until:
                self._report.record_loss(f"{victim.home.name} started a sandbox on a full disk")

        await trio.to_thread.run_sync(fill, filler)
        until = trio.current_time() + FULL_TIME
        await gather([keep_full, self._witness.write_much, start_another])
        return has_stalled

    async def throttle(self, victim: Member) -> bool:
        before = _refusals(victim)
        await self._during(self._throttled(), self._witness.pause_and_resume)
        return _refusals(victim) > before

    async def stop_throttled(self, victim: Member) -> bool:
        return await self._restart_during(self._throttled(), victim)

    async def stop_away(self, victim: Member) -> bool:
        return await self._restart_during(self._on_all_relays(StoreRelay.away), victim)

    async def stop_outbox(self, victim: Member) -> bool:
        """Keep the store away for a whole stop, and until the next start is waiting for it."""
        async with trio.open_nursery() as nursery:
            with self._on_all_relays(StoreRelay.away):
                await self._cluster.stop(victim)
                has_outbox = any(victim.home.glob("outbox/sandboxes/*"))
                before = _refusals(victim)
                nursery.start_soon(self._cluster.start, victim)
                await _comes_true(lambda: _refusals(victim) > before)
                await trio.sleep(self._rng.choice(STOPPED_TIMES))
        return has_outbox

    async def _restart_during(self, outage: AbstractContextManager[None], victim: Member) -> bool:
        had_guests, before = bool(victim.node.vmms()), _refusals(victim)
        await self._during(outage, partial(self._cluster.stop, victim))
        await self._cluster.start(victim)
        return had_guests and _refusals(victim) > before

    async def _during(
        self, outage: AbstractContextManager[None], work: Callable[[], Awaitable[None]]
    ) -> None:
        """Begin `work` in an outage of a random length, and wait for the end of both."""
        async with trio.open_nursery() as nursery:
            with outage:
                nursery.start_soon(work)
                await trio.sleep(self._rng.uniform(*OUTAGE_RANGE))

    def _throttled(self) -> AbstractContextManager[None]:
        share = self._rng.choice(THROTTLED_SHARES)
        return self._on_all_relays(lambda relay: relay.throttling(share))

    @contextmanager
    def _on_all_relays(
        self, state: Callable[[StoreRelay], AbstractContextManager[None]]
    ) -> Iterator[None]:
        with ExitStack() as stack:
            for relay in filter(None, (member.relay for member in self._cluster.members)):
                stack.enter_context(state(relay))
            yield


class Fault(NamedTuple):
    title: str  # In the report.
    inject: Callable[[Injector, Member], Awaitable[bool]]
    recovery_time: float  # For how long after it requests may still fail.
    needs_s3: bool = False


FAULTS = {
    "kill": Fault("nodes killed", Injector.kill, REVOKE_AFTER),
    "kill-worker": Fault("workers killed", Injector.kill_worker, NOTICE_TIME),
    "restart": Fault("nodes restarted", Injector.restart, 0),
    "drain": Fault("nodes drained", Injector.drain, 0),
    "freeze": Fault("nodes frozen past their lease", Injector.freeze, REVOKE_AFTER),
    "full-disk": Fault("disks filled", Injector.fill_disk, NOTICE_TIME),
    "throttle": Fault("stores throttled", Injector.throttle, BACK_OFF_TIME, True),
    "stop-throttled": Fault("stops while throttled", Injector.stop_throttled, BACK_OFF_TIME, True),
    "stop-away": Fault("stops in an outage", Injector.stop_away, BACK_OFF_TIME, True),
    "stop-outbox": Fault("stops that left an outbox", Injector.stop_outbox, BACK_OFF_TIME, True),
}


def _runs(member: Member, sandbox_id: str) -> bool:
    return sandbox_id in member.node.vmms().values()


async def _has_stalled_guest(member: Member) -> bool:
    reply = await member.node.api.get(f"/nodes/{member.node_id}")
    return reply.is_success and reply.json()["stalledDisks"] > 0


def _refusals(member: Member) -> int:
    return member.relay.throttled + member.relay.dropped if member.relay else 0


async def _comes_true(condition: Callable[[], bool]) -> bool:
    deadline = trio.current_time() + RETRY_TIMEOUT
    while not condition():
        if trio.current_time() > deadline:
            return False
        await trio.sleep(POLL_INTERVAL)
    return True
