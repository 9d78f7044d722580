"""Starts a node's sandboxes on all of its workers."""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any, TypeVar

import trio

from aenv.cluster.placement import deal
from aenv.cluster.scheduler import DISCARD_TIMEOUT, Result
from aenv.errors import AenvError
from aenv.node.workers.calls import pack_error, unpack_error
from aenv.node.workers.lending import Lender, Loan
from aenv.node.workers.siblings import Siblings
from aenv.sandbox.labels import LabelChanges
from aenv.sandbox.manager import SandboxManager
from aenv.sandbox.snapshot import Snapshot
from aenv.storage.pins import Pins
from aenv.storage.records import SandboxRecord, SandboxSettings
from aenv.tasks import gather

T = TypeVar("T")


class Starter:
    def __init__(self, siblings: Siblings, manager: SandboxManager, lender: Lender) -> None:
        self._siblings = siblings
        self._manager = manager
        self._lender = lender
        siblings.handle("start_borrowed", self._start_borrowed)

    async def start(
        self,
        snapshot: Snapshot,
        settings: SandboxSettings,
        parent: str | None,
        labels: Sequence[LabelChanges],
    ) -> list[Result]:
        """As `SandboxManager.start`, wherever on the node there is least to do."""

        async def start_on(index: int, share: Sequence[LabelChanges]) -> list[Result]:
            if index == self._siblings.index:
                return await self._manager.start(snapshot, settings, parent, share)
            try:
                await snapshot.prefetch()
                loan = await self._lender.lend(snapshot)
                order = {"loan": loan, "settings": settings, "parent": parent, "labels": share}
                answers = await self._siblings.call(index, "start_borrowed", **order)
            except AenvError as error:
                return [error] * len(share)
            return [x if isinstance(x, SandboxRecord) else unpack_error(x) for x in answers]

        return await start_in_shares(
            self._siblings,
            labels,
            start_on,
            lambda x: x.id if isinstance(x, SandboxRecord) else None,
        )

    async def _start_borrowed(
        self,
        loan: Loan,
        settings: SandboxSettings,
        parent: str | None,
        labels: Sequence[LabelChanges],
    ) -> list[Any]:
        with Pins() as pins:
            snapshot = await self._lender.borrow(loan, pins)
            if snapshot.memory:
                snapshot.memory.ram.skip_prefetch(await snapshot.find_working_set())
            if parent is None:
                self._manager.snapshots.keep(snapshot.original or snapshot)
            results = await self._manager.start(snapshot, settings, parent, labels)
        return [x if isinstance(x, SandboxRecord) else pack_error(x) for x in results]


async def start_in_shares(
    siblings: Siblings,
    labels: Sequence[LabelChanges],
    start_on: Callable[[int, Sequence[LabelChanges]], Awaitable[list[T]]],
    id_of: Callable[[T], str | None],
) -> list[T]:
    """Call `start_on` with each worker and its share. Cancelling leaves no sandbox behind."""
    shares, results = deal(labels, siblings.divide(len(labels))), dict[int, list[T]]()
    if len(shares) == 1:
        return await start_on(*shares.popitem())

    async def start_share(index: int, share: Sequence[LabelChanges]) -> None:
        results[index] = await start_on(index, share)

    try:
        await gather(partial(start_share, *each) for each in shares.items())
    except BaseException:  # Nobody will ever learn their ids.
        with trio.move_on_after(DISCARD_TIMEOUT, shield=True):
            await discard(siblings, filter(None, map(id_of, chain(*results.values()))))
        raise
    return [result for index in shares for result in results[index]]


async def discard(siblings: Siblings, sandbox_ids: Iterable[str]) -> None:
    by_owner: dict[int, list[str]] = {}
    for sandbox_id in sandbox_ids:
        by_owner.setdefault(siblings.owner_of(sandbox_id), []).append(sandbox_id)

    async def discard_on(index: int) -> None:
        with suppress(AenvError):
            await siblings.call(index, "discard", sandbox_ids=by_owner[index])

    await gather(partial(discard_on, index) for index in by_owner)
