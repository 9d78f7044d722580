"""Moves sandboxes to other nodes: a resume on a full node, and a drain."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from typing import Any

import trio

from aenv import logs
from aenv.cluster.ownership import Ownership
from aenv.cluster.peers import Peers
from aenv.cluster.placement import rank
from aenv.cluster.scheduler import MAX_ROUNDS, NO_ROOM, Scheduler, is_refusal
from aenv.errors import AenvError, Busy, Conflict, GuestGone, NotFound, Unavailable
from aenv.ids import is_id, origin_node
from aenv.p2p.mesh import Unreachable
from aenv.sandbox.machine import Machine
from aenv.sandbox.manager import SandboxManager
from aenv.sandbox.protocols import OwnershipLost
from aenv.sandbox.sandbox import MIN_WAKE_TIMEOUT, Sandbox
from aenv.sandbox.snapshot import Size
from aenv.sandbox.state import now
from aenv.storage.records import SandboxRecord
from aenv.storage.table import from_fields
from aenv.tasks import KeyedLock, first_error, gather

MAX_CONCURRENT_MOVES = 4
# For the requests under way when a move or a stop begins. Longer ones end, as at any pause.
GRACE_PERIOD = 5.0
# They queue as one team, since a sandbox's own is known only once it is taken over.
MOVES = "moves"

log = logging.getLogger(__name__)


class Migrator:
    def __init__(
        self, manager: SandboxManager, ownership: Ownership, peers: Peers, scheduler: Scheduler
    ) -> None:
        self._manager = manager
        self._peers = peers
        self._ownership = ownership
        self._scheduler = scheduler
        self._moving = KeyedLock[str]()  # Held on both nodes during a move.
        self._requests: dict[str, set[trio.Event]] = {}
        peers.provide("is_here", self.is_here)
        peers.provide("resume", self._resume_for_peer)
        peers.provide("describe", self._describe)
        peers.provide("taken", self._confirm)
        peers.provide("drain", self._drain)

    async def is_here(self, sandbox_id: str) -> bool:
        """Say whether this node has the sandbox. Waits out a move, so it is never in between."""
        if sandbox_id in self._moving.in_use:
            async with self._moving.hold(sandbox_id):
                pass
        registry = self._manager.registry
        sandbox = registry.sandboxes.get(sandbox_id)
        if sandbox and sandbox.record.state == "paused":
            await sandbox.confirm()
        if sandbox_id in registry:
            return True
        is_parked = is_id(sandbox_id) and await self._manager.parked.confirm(sandbox_id)
        return is_parked or sandbox_id in registry

    @contextmanager
    def serving(self, sandbox_id: str) -> Iterator[None]:
        """Track a request, so that a move gives it time to finish. Enter right after `is_here`."""
        requests, done = self._requests.setdefault(sandbox_id, set()), trio.Event()
        requests.add(done)
        sandbox = self._manager.registry.sandboxes.get(sandbox_id)
        try:
            with first_error():
                yield
        except GuestGone:
            if sandbox and sandbox.was_suspended:  # The SDKs would take it for killed.
                raise Unavailable(
                    f"a restart or a move of sandbox {sandbox_id} cut this call short"
                ) from None
            raise
        finally:
            done.set()
            requests.remove(done)
            if not requests:
                del self._requests[sandbox_id]

    async def finish_requests(self, sandbox_id: str | None = None) -> None:
        """Give the requests under way for one sandbox, or for all, a moment to finish."""
        names = list(filter(None, self._requests)) if sandbox_id is None else [sandbox_id]
        with trio.move_on_after(GRACE_PERIOD):
            for request in [each for name in names for each in self._requests.get(name, ())]:
                await request.wait()

    async def record_of(self, sandbox_id: str) -> SandboxRecord:
        """Get a sandbox's record from its owner."""
        owner = self._manager.node_id
        if self._peers.mesh and not await self._peers.call(owner, "is_here", sandbox_id=sandbox_id):
            row = await self._ownership.records.get(sandbox_id)
            owner = row.record.owner if row else origin_node(sandbox_id)
        try:
            record = await self._peers.call(owner, "describe", sandbox_id=sandbox_id)
        except Unreachable:
            record = await self._peers.call(self._peers.node_id, "describe", sandbox_id=sandbox_id)
        return from_fields(SandboxRecord, record, name=f"the reply of node {owner}")

    async def _describe(self, sandbox_id: str) -> dict[str, Any]:
        return (await self._manager.find(sandbox_id)).record.model_dump()

    async def connect(
        self, sandbox: Sandbox, timeout: int, *, reboot: bool, size: Size
    ) -> tuple[SandboxRecord, bool]:
        """Connect to a sandbox, and resume it on another node if this one has no room."""
        try:
            resumed = await sandbox.connect(timeout, reboot=reboot, size=size)
        except AenvError as error:
            if not self._could_resume_elsewhere(sandbox, error):
                raise
            async with self._moving.hold(sandbox.id):
                if sandbox.record.is_suspended:
                    return await self._move_suspended(sandbox), False
                return await self._resume_elsewhere(sandbox, timeout, reboot, size), True
        return sandbox.record, resumed

    async def resume_suspended(self, sandbox: Sandbox) -> None:
        """Let a suspended sandbox run on, here or else on another node."""

        async def resume_here() -> None:
            async with self._moving.hold(sandbox.id):  # Not while it queues: a kill would wait.
                await sandbox.commands.submit(sandbox.resume_suspended)

        try:
            await sandbox.in_turn(resume_here)
        except AenvError as error:
            if not self._could_resume_elsewhere(sandbox, error):
                raise
            async with self._moving.hold(sandbox.id):
                if sandbox.record.is_suspended:
                    await self._move_suspended(sandbox)

    def _could_resume_elsewhere(self, sandbox: Sandbox, error: AenvError) -> bool:
        # A suspended one may have come from a node with another CPU, which is a conflict.
        causes = (Busy, Conflict) if sandbox.record.is_suspended else (Busy,)
        is_paused = sandbox.record.state == "paused"
        may_help = isinstance(error, causes) and is_refusal(error)
        return is_paused and may_help and bool(self._peers.heard())

    async def reach(self, sandbox: Sandbox) -> Machine:
        """Return a sandbox's machine. Raises `OwnershipLost` if it resumed on another node."""
        await self._manager.lease.require_lease()
        if self._manager.admission.is_stopping:  # A call that has not begun can safely be repeated.
            raise Unavailable("the node is stopping")
        try:
            return await sandbox.reach()
        except AenvError as error:
            if not self._could_resume_elsewhere(sandbox, error):
                raise
        if sandbox.record.is_suspended:
            await self.resume_suspended(sandbox)
        else:
            timeout = max(sandbox.record.settings.timeout, MIN_WAKE_TIMEOUT)
            await self.connect(sandbox, timeout, reboot=False, size=Size())
        if sandbox.state.lost:
            raise OwnershipLost(sandbox.id, await self._ownership.records.get(sandbox.id))
        return await sandbox.reach()

    def _unfit_for(self, sandbox: Sandbox) -> set[str]:
        """The nodes that it cannot move to: this one, and those that cannot read its record."""
        return {self._manager.node_id, *self._peers.older_than(sandbox.record.format_version)}

    async def _move_suspended(self, sandbox: Sandbox) -> SandboxRecord:
        # Only a peer of the first release goes by this. Others find the deadline in the record.
        left = max(0, math.ceil(sandbox.record.end_at - now()))
        return await self._resume_elsewhere(sandbox, left, False, Size())

    async def _resume_elsewhere(
        self, sandbox: Sandbox, timeout: int, reboot: bool, size: Size
    ) -> SandboxRecord:
        is_suspended = sandbox.record.is_suspended
        await sandbox.commit_pause()
        us = self._manager.node_id
        arguments = {"sandbox_id": sandbox.id, "timeout": timeout, "reboot": reboot, "source": us}
        arguments["request"] = logs.current_request()
        refusal: AenvError = Busy(NO_ROOM)
        unfit = self._unfit_for(sandbox)
        likely = rank(self._scheduler.candidates(without=unfit))
        # Gossip lags, so a node that seems to have no room may have some by now.
        others = [
            peer.node_id for peer in self._peers.heard() if peer.node_id not in {*likely, *unfit}
        ]
        try:
            for node_id in [*likely, *others][:MAX_ROUNDS]:
                try:
                    record = await self._peers.call(
                        node_id, "resume", size=asdict(size), **arguments
                    )
                except AenvError as error:
                    if not is_refusal(error):
                        raise
                    refusal = error
                    # That node may have taken it and left it paused, which the next would undo.
                    row = await self._ownership.records.get(sandbox.id) if is_suspended else None
                    if row and row.record.visible_state == "paused":
                        break
                else:
                    return from_fields(SandboxRecord, record, name=f"the reply of node {node_id}")
            raise refusal
        finally:
            await sandbox.confirm()

    async def _resume_for_peer(
        self,
        sandbox_id: str,
        timeout: int,
        reboot: bool,
        size: dict[str, Any],
        source: str,
        request: str | None,
    ) -> dict[str, Any]:
        self._manager.admission.require_room()
        if sandbox_id in self._moving.in_use:  # Each node would wait for the other.
            raise Busy(f"sandbox {sandbox_id} is being moved already")
        turn = self._manager.admission.turn(sandbox_id, MOVES, wait_for_room=False)
        async with self._moving.hold(sandbox_id), turn:
            sandbox = await self._manager.find(sandbox_id)
            self._peers.record_source(sandbox.record.snapshot_id, source)
            with logs.context(request=request):
                if sandbox.record.visible_state == "running":
                    await sandbox.resume_suspended()
                else:
                    await sandbox.connect(timeout, reboot=reboot, size=Size(**size))
        return sandbox.record.model_dump()

    async def _drain(self, drained: bool) -> dict[str, dict[str, str]]:
        """Move every running sandbox away. Reports where each went, or why it stayed."""
        self._manager.admission.is_drained = drained
        report: dict[str, dict[str, str]] = {"moved": {}, "stayed": {}}

        async def move(sandbox: Sandbox) -> None:
            try:
                # A move that has begun is finished, even if whoever asked hangs up.
                with trio.CancelScope(shield=True):
                    if target := await self._move(sandbox):
                        report["moved"][sandbox.id] = target
            except NotFound:
                pass  # It ended meanwhile.
            except AenvError as error:
                report["stayed"][sandbox.id] = str(error)

        registry = self._manager.registry
        sandboxes = (
            dict.fromkeys([*registry.active(), *registry.suspended.values()]) if drained else {}
        )
        await gather([partial(move, sandbox) for sandbox in sandboxes], limit=MAX_CONCURRENT_MOVES)
        return report

    async def _move(self, sandbox: Sandbox) -> str | None:
        """Move one sandbox. Returns its new node, or None if it stopped running by itself."""
        if not rank(self._scheduler.candidates(without=(unfit := self._unfit_for(sandbox)))):
            raise Busy(f"no other {'upgraded ' * (len(unfit) > 1)}node has room")
        async with self._moving.hold(sandbox.id):
            await self.finish_requests(sandbox.id)
            await sandbox.suspend(commit=True)
            if not sandbox.record.is_suspended:
                return None
            try:
                return (await self._move_suspended(sandbox)).owner
            except AenvError:
                with self._manager.admission.readmitting(sandbox.id):
                    await (await self._manager.find(sandbox.id)).resume_suspended()
                raise

    async def _confirm(self, sandbox_id: str) -> None:
        await self._manager.confirm(sandbox_id)
