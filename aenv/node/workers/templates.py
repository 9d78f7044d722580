"""Templates for a worker. Boots and the names of sealed snapshots are left to the main process.

So a burst of creates boots an image once, and a sealed name resolves on every worker at once.
"""

from collections.abc import Awaitable, Callable, Sequence

from cachetools import TTLCache

from aenv.api.control.services import Services
from aenv.cluster.peers import Peers
from aenv.node.workers.lending import Lender, Loan
from aenv.node.workers.siblings import MAIN, Siblings
from aenv.sandbox.snapshot import Size, Snapshot
from aenv.sandbox.snapshot_store import SnapshotStore
from aenv.storage.pins import Pins
from aenv.storage.records import Startup
from aenv.storage.stores.base import Store
from aenv.teams import TeamScoped
from aenv.template.boot import TemplateBooter
from aenv.template.catalog import Catalog
from aenv.template.images.cold_start import ImageSpec
from aenv.template.names import Reference, ResolvedTemplate
from aenv.template.public import Teams
from aenv.template.snapshot_cache import MAX_RECENT, RECENT_FOR


def serve_templates(
    siblings: Siblings, services: Services, lender: Lender, tell_all: Callable[[], Awaitable[None]]
) -> None:
    """Answer the workers' calls, in the main process."""

    async def resolve(team: str, text: str) -> ResolvedTemplate:
        return await services.of(team).catalog.resolve(text)

    async def publish(loan: Loan, reference: Reference | None, sealed: bool) -> ResolvedTemplate:
        catalog = services.of(loan.team).catalog
        with Pins() as pins:
            snapshot = await lender.borrow(loan, pins)
            if not sealed:
                return await catalog.publish(snapshot, reference)
            resolved = await catalog.publish_sealed(snapshot, reference)
        await tell_all()
        return resolved

    async def boot_at_size(team: str, template: ResolvedTemplate, size: Size) -> str:
        with Pins() as pins:
            return (await services.of(team).booter.open_at_size(template, size, pins)).id

    async def boot_image(team: str, spec: ImageSpec) -> str:
        with Pins() as pins:
            return (await services.of(team).cold_starts.open(spec, pins)).id

    for handler in resolve, publish, boot_at_size, boot_image:
        siblings.handle(handler.__name__, handler)


class WorkerCatalog(Catalog):
    def __init__(
        self,
        store: Store,
        snapshots: SnapshotStore,
        peers: Peers,
        teams: Teams,
        siblings: Siblings,
        lender: Lender,
    ) -> None:
        super().__init__(store, snapshots, peers, teams)
        self.pending_in_main: set[str] = set()
        self._siblings = siblings
        self._lender = lender

    async def resolve(self, text: str) -> ResolvedTemplate:
        if not self._is_pending(Reference.split(text)):
            return await super().resolve(text)
        resolved: ResolvedTemplate = await self._siblings.call(
            MAIN, "resolve", team=self.team, text=text
        )
        return resolved

    async def publish(
        self,
        snapshot: Snapshot,
        reference: Reference | None,
        *,
        tags: Sequence[str] = (),
        build_id: str | None = None,
        startup: Startup | None = None,
    ) -> ResolvedTemplate:
        assert not (tags or build_id or startup), "builds run in the main process"
        if reference and self._is_pending(reference):  # It must come after those.
            return await self._publish_in_main(snapshot, reference, sealed=False)
        return await super().publish(snapshot, reference)

    async def publish_sealed(
        self, snapshot: Snapshot, reference: Reference | None
    ) -> ResolvedTemplate:
        return await self._publish_in_main(snapshot, reference, sealed=True)

    def _is_pending(self, reference: Reference) -> bool:
        pending = self.pending_in_main
        return bool(pending and pending & {reference.name, self.id_of(reference)})

    async def _publish_in_main(
        self, snapshot: Snapshot, reference: Reference | None, *, sealed: bool
    ) -> ResolvedTemplate:
        order = {"loan": await self._lender.lend(snapshot), "reference": reference}
        resolved: ResolvedTemplate = await self._siblings.call(
            MAIN, "publish", sealed=sealed, **order
        )
        return resolved


class WorkerBoots(TeamScoped):
    """Stands in for `TemplateBooter` and `ColdStarts`, as far as a create uses them."""

    def __init__(self, siblings: Siblings, catalog: Catalog, booter: TemplateBooter) -> None:
        self._siblings = siblings
        self._catalog = catalog
        self._booter = booter
        self._booted: TTLCache[tuple[str, str, Size], str] = TTLCache(MAX_RECENT, RECENT_FOR)

    async def open_at_size(self, template: ResolvedTemplate, size: Size, pins: Pins) -> Snapshot:
        snapshot = await self._catalog.open(template.build.snapshot_id, pins)
        start = self._booter.starting_point(snapshot, template.build.startup, size)
        if start is snapshot or template.build.startup is None:
            return start
        if (booted := self._booted.get(key := (self.team, template.build.id, size))) is None:
            booted = await self._siblings.call(
                MAIN, "boot_at_size", team=self.team, template=template, size=size
            )
            self._booted[key] = booted
        return await self._catalog.open(booted, pins)

    async def open(self, spec: ImageSpec, pins: Pins) -> Snapshot:
        booted = await self._siblings.call(MAIN, "boot_image", team=self.team, spec=spec)
        return await self._catalog.open(booted, pins)
