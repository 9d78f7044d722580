"""Creates and forks sandboxes wherever there is room: on this node, or on its peers."""

import logging
import os
import random
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeGuard

import trio

from aenv import logs
from aenv.cluster.peers import Handler, Peers
from aenv.cluster.placement import Candidate, deal, distribute, rank
from aenv.errors import (
    AenvError,
    Busy,
    Conflict,
    NewerFormat,
    NotFound,
    QuotaExceeded,
    Unavailable,
    Unsupported,
)
from aenv.ids import new_id
from aenv.p2p.mesh import Advert, Load, Peer
from aenv.p2p.rpc import Failure, describe_error, rebuild_error
from aenv.p2p.wire import Unreachable
from aenv.sandbox.labels import LabelChanges, check_changes
from aenv.sandbox.manager import SandboxManager
from aenv.sandbox.sandbox import Sandbox
from aenv.sandbox.snapshot import SAME_SIZE, Snapshot
from aenv.sandbox.snapshot_store import Preview
from aenv.sandbox.state import next_state
from aenv.sandbox.volumes.mounts import inherited, mounts_on
from aenv.storage.envelope import FORMAT_VERSION
from aenv.storage.pins import Pins
from aenv.storage.records import GuestSettings, SandboxRecord, SandboxSettings
from aenv.storage.table import from_fields
from aenv.tasks import gather
from aenv.teams import DEFAULT_TEAM

PEERS_COMPARED = 4
MAX_ROUNDS = 4
DISCARD_TIMEOUT = 10.0
NO_ROOM = "no node has room for another sandbox (max_sandboxes, memory_reserve, disk_reserve)"

Result = SandboxRecord | AenvError
StartHere = Callable[
    [Snapshot, SandboxSettings, str | None, Sequence[LabelChanges]], Awaitable[list[Result]]
]

log = logging.getLogger(__name__)


def is_refusal(result: Result) -> TypeGuard[AenvError]:
    """Whether another node may do better: it has room, is there, or runs the right software."""
    kinds = Busy, Unavailable, Conflict, NewerFormat, Unsupported
    return isinstance(result, kinds) and not isinstance(result, QuotaExceeded)


class Scheduler:
    def __init__(self, manager: SandboxManager, peers: Peers) -> None:
        self._manager = manager
        self._peers = peers
        self.start_here: StartHere = manager.start  # With workers, it chooses among them.
        manager.admission.has_room_elsewhere = lambda: bool(self._peers_with_room())
        peers.provide("commit", self._commit_for_peer)
        peers.provide("start", self._start_for_peer)
        peers.provide("discard", self._discard)

    async def advert(self) -> Advert:
        """Describe this node, for gossip."""
        return Advert(self._load(), await self._manager.host.blocks.held_layers())

    def candidates(
        self, layers: Collection[str] = (), *, sample: int | None = None, without: Collection[str]
    ) -> list[Candidate]:
        """List this node and the peers with room. A sample keeps all nodes from choosing one."""
        peers = [peer for peer in self._peers_with_room() if peer.node_id not in without]
        random.shuffle(peers)
        found = []
        if self._manager.node_id not in without:
            # It has the snapshot open, since it has just been asked to start it.
            found.append(_candidate(self._manager.node_id, self._load(), 0, is_local=True))
        for peer in peers[:sample]:
            missing = sum(not peer.holds(layer) for layer in layers) / max(1, len(layers))
            found.append(_candidate(peer.node_id, peer.load, missing, is_local=False))
        return found

    def _peers_with_room(self) -> list[Peer]:
        accepting = (peer for peer in self._peers.heard() if peer.load.accepting)
        return [peer for peer in accepting if peer.load.running < peer.load.capacity]

    def _too_old_for(self, settings: SandboxSettings, version: int) -> set[str]:
        """The nodes that would refuse a start with these settings, which also needs `version`."""
        return self._peers.older_than(max(settings.format_version, version))

    def _load(self) -> Load:
        admission, cpus = self._manager.admission, len(os.sched_getaffinity(0))
        return Load(admission.load, admission.capacity, cpus, admission.is_accepting)

    async def create(self, snapshot: Snapshot, settings: SandboxSettings) -> SandboxRecord:
        if snapshot.volumes or settings.volumes:
            settings = settings.replace(volumes=mounts_on(snapshot, settings.volumes))
        layers = [layer for each in snapshot.stacks if each.record for layer in each.record.layers]
        refusals: dict[str, AenvError] = {}
        # A team may have published the snapshot, whose manifest then has version 2.
        too_old = self._too_old_for(settings, 1 if snapshot.team == DEFAULT_TEAM else 2)
        for _ in range(MAX_ROUNDS):
            node_id = self._manager.node_id  # With no room in sight, it waits here for some.
            if self._peers_with_room():
                without = {*refusals, *too_old}
                candidates = self.candidates(layers, sample=PEERS_COMPARED, without=without)
                node_id = (rank(candidates) or [node_id])[0]
            if node_id in refusals:
                break
            (result,) = await self._start_on(node_id, snapshot, settings, None, [{}])
            if isinstance(result, SandboxRecord):
                return result
            if not is_refusal(result):
                raise result
            refusals[node_id] = result
        raise self._summary(refusals)

    async def fork(
        self, source: Sandbox, labels: Sequence[LabelChanges], timeout: int, *, spread: bool
    ) -> list[Result]:
        """Capture once, and restore a child for each of `labels`. Each may fail by itself."""
        settings, us = source.record.settings, self._manager.node_id
        settings = settings.replace(timeout=timeout, volumes=inherited(settings.volumes))
        children = range(len(labels))
        too_old = self._too_old_for(settings, 2 if any(labels) else 1)
        results: dict[int, Result] = {}
        refusals: dict[str, AenvError] = {}

        async def start_share(snapshot: Snapshot, node_id: str, share: list[int]) -> None:
            own = [labels[child] for child in share]
            answers = await self._start_on(node_id, snapshot, settings, source.id, own)
            for child, result in zip(share, answers, strict=True):
                if is_refusal(result):
                    refusals[node_id] = result
                else:
                    results[child] = result

        next_state(source.record, "capture")
        check_changes(settings.metadata, labels)
        if refusal := await self._refusal_of_any_child(source.record, too_old):
            return [refusal] * len(labels)
        try:
            async with source.capturing() as snapshot:
                for _ in range(MAX_ROUNDS):
                    if not (missing := [child for child in children if child not in results]):
                        break
                    candidates = self.candidates(without={*refusals, *too_old})
                    counts = distribute(len(missing), candidates, spread=spread)
                    if not counts and us not in refusals:
                        counts[us] = len(missing)  # They wait here for room.
                    shares = deal(missing, counts)
                    await gather(partial(start_share, snapshot, *each) for each in shares.items())
        except BaseException:  # Nobody will ever learn their ids.
            started = [x for x in results.values() if isinstance(x, SandboxRecord)]
            with trio.move_on_after(DISCARD_TIMEOUT, shield=True):
                await self._discard_all(started)
            raise
        if len(results) < len(labels):
            refusal = self._summary(refusals) if refusals else self._local_refusal()
            results = dict.fromkeys(children, refusal) | results
        return [results[child] for child in children]

    async def _refusal_of_any_child(
        self, source: SandboxRecord, too_old: set[str]
    ) -> AenvError | None:
        """Say why no child of a fork could start, since its capture would then be waste."""
        admission, team, us = self._manager.admission, source.settings.team, self._manager.node_id
        try:
            async with admission.claim_quota(team, new_id(), SAME_SIZE.usage_after(source)):
                pass
        except QuotaExceeded as error:
            return error
        if not rank(self.candidates(without=too_old)):
            try:
                async with admission.turn(new_id(), team):
                    pass
            except AenvError as error:
                if not rank(self.candidates(without={us, *too_old})):
                    return self._summary({us: error})
        return None

    async def _start_on(
        self,
        node_id: str,
        snapshot: Snapshot,
        settings: SandboxSettings,
        parent: str | None,
        labels: Sequence[LabelChanges],
    ) -> list[Result]:
        if node_id == self._manager.node_id:
            return await self.start_here(snapshot, settings, parent, labels)
        count = len(labels)
        request = partial(
            self._peers.call,
            node_id,
            "start",
            source=self._manager.node_id,
            snapshot_id=snapshot.id,
            cold_boot=None if snapshot.memory else snapshot.guest.model_dump(),
            settings=settings.model_dump(),
            parent=parent,
            count=count,
            request=logs.current_request(),
            # A node that would ignore some of the settings refuses these arguments.
            **({"version": version} if (version := settings.format_version) > 1 else {}),
            **({"labels": labels} if any(labels) else {}),
        )
        try:
            answers = await self._send_snapshot(node_id, snapshot, request)
        except AenvError as error:
            return [error] * count
        try:
            return [_decode(answer, node_id) for answer in answers]
        except NewerFormat as error:  # Nobody will ever learn their ids.
            await self._discard_on(node_id, [x["id"] for x in answers if isinstance(x, dict)])
            return [error] * count

    async def _send_snapshot(self, node_id: str, snapshot: Snapshot, request: Handler) -> Any:
        """Make the request with a preview if there is one, and otherwise after the commit."""
        if preview := await self._manager.snapshots.preview(snapshot):
            try:
                return await request(preview=preview.model_dump())
            except Unreachable:
                raise
            except Unavailable as error:  # A second try at the upload gives the layers other names.
                log.info("node %s gets its order again after the commit: %s", node_id, error)
        await self._manager.snapshots.commit(snapshot.original or snapshot)
        return await request(preview=None)

    async def _start_for_peer(
        self,
        source: str,
        snapshot_id: str,
        preview: dict[str, Any] | None,
        cold_boot: dict[str, Any] | None,
        settings: dict[str, Any],
        parent: str | None,
        count: int,
        request: str | None,
        version: int = 1,
        labels: Sequence[LabelChanges] = (),
    ) -> list[object]:
        if version > FORMAT_VERSION:
            raise Unsupported(f"node {self._manager.node_id} is too old for this sandbox")
        self._manager.admission.require_room()
        self._peers.record_source(snapshot_id, source)
        name = f"the order of node {source}"
        chosen = from_fields(SandboxSettings, settings, name=name)
        early = None if preview is None else from_fields(Preview, preview, name=name)
        async with self._open(source, snapshot_id, early) as snapshot:
            origin = snapshot
            if cold_boot is not None:
                guest = from_fields(GuestSettings, cold_boot, name=name)
                origin = replace(snapshot, guest=guest, memory=None, original=snapshot)
            with logs.context(request=request):
                results = await self._manager.start(
                    origin, chosen, parent, labels or [{}] * count, wait_for_room=False
                )
            if parent is None and snapshot.committed:
                self._manager.snapshots.keep(snapshot)
            return list(map(_encode, results))

    @asynccontextmanager
    async def _open(
        self, source: str, snapshot_id: str, preview: Preview | None
    ) -> AsyncIterator[Snapshot]:
        """Open a peer's snapshot. With a preview, guests restore while it is still uploading."""
        snapshots = self._manager.snapshots
        commit = partial(self._peers.call, source, "commit", snapshot_id=snapshot_id)
        with Pins() as pins:
            if preview and self._manager.config.peer_frames:
                async with snapshots.load_early(preview, commit, pins) as snapshot:
                    yield snapshot
            else:
                if preview:
                    await commit()
                yield await snapshots.load(snapshot_id, pins)

    async def _commit_for_peer(self, snapshot_id: str) -> None:
        with Pins() as pins:
            try:
                snapshot = await self._manager.snapshots.load(snapshot_id, pins)
            except NotFound as error:
                raise Unavailable(f"snapshot {snapshot_id} was lost before its commit") from error
            await self._manager.snapshots.commit(snapshot)

    async def _discard_all(self, records: list[SandboxRecord]) -> None:
        async def discard(owner: str) -> None:
            await self._discard_on(owner, [x.id for x in records if x.owner == owner])

        await gather(partial(discard, owner) for owner in sorted({x.owner for x in records}))

    async def _discard_on(self, node_id: str, sandbox_ids: list[str]) -> None:
        with suppress(AenvError):
            await self._peers.call(node_id, "discard", sandbox_ids=sandbox_ids)

    async def _discard(self, sandbox_ids: list[str]) -> None:
        await gather(partial(self._manager.discard, sandbox_id) for sandbox_id in sandbox_ids)

    def _local_refusal(self) -> AenvError:
        try:
            self._manager.admission.require_room()
        except AenvError as error:
            return self._summary({self._manager.node_id: error})
        return self._summary({})

    def _summary(self, refusals: dict[str, AenvError]) -> AenvError:
        """Say why nothing more could start, preferring a cause other than a lack of room."""
        causes = sorted(refusals.values(), key=lambda error: isinstance(error, Busy))
        if causes and not isinstance(causes[0], Busy):
            return causes[0]
        return Busy(f"{NO_ROOM}: {causes[0]}" if causes else NO_ROOM)


def _candidate(node_id: str, load: Load, missing: float, *, is_local: bool) -> Candidate:
    room = max(0, load.capacity - load.running) if load.accepting else 0
    return Candidate(node_id, load.running, room, max(1, load.cpus), missing, is_local)


def _encode(result: Result) -> object:
    if isinstance(result, SandboxRecord):
        return result.model_dump()
    return describe_error(result)


def _decode(answer: Any, node_id: str) -> Result:
    if isinstance(answer, dict):
        return from_fields(SandboxRecord, answer, name=f"the reply of node {node_id}")
    return rebuild_error(Failure(*answer))
