"""The catalog of templates, which are named snapshots: resolve, publish, tag and delete."""

import time
import uuid
from collections.abc import Callable, Collection, Sequence, Set
from contextlib import suppress
from functools import partial
from itertools import chain

import trio

from aenv.cluster.peers import Peers
from aenv.errors import Conflict, Forbidden, InvalidRequest, NotFound, Unavailable
from aenv.ids import is_id
from aenv.sandbox.snapshot import Snapshot
from aenv.sandbox.snapshot_store import SnapshotStore
from aenv.storage.pins import Pins
from aenv.storage.records import Build, Startup, TemplateRecord
from aenv.storage.stores.base import Store
from aenv.storage.table import MAX_CONCURRENT_READS, Table
from aenv.tasks import gather, time_limit
from aenv.teams import TeamScoped
from aenv.template.names import DEFAULT_TAG, Reference, ResolvedTemplate, is_build_id
from aenv.template.public import PublicTemplates, Teams
from aenv.template.template_cache import Name, TemplateCache

MAX_TAGS = 1000
COMMIT_TIMEOUT = 60.0


class Catalog(TeamScoped):
    """A team's own templates, and behind them those that other teams have made public."""

    def __init__(
        self,
        store: Store,
        snapshots: SnapshotStore,
        peers: Peers | None = None,
        teams: Teams = dict,
    ) -> None:
        """Without `peers` nothing is cached, and no other node may use the store."""
        self._cache = TemplateCache(store, peers, self._read_for) if peers else None
        self._templates = Table(store, TemplateRecord)
        self._public = PublicTemplates(self._templates, teams)
        self._snapshots = snapshots
        self.evict = snapshots.evict
        # Names of `sealed` snapshots that are not in the store yet, oldest first.
        self._pending: dict[trio.Event, ResolvedTemplate] = {}

    async def run(self) -> None:
        if self._cache:
            await self._cache.refresh_forever()

    async def resolve(self, text: str) -> ResolvedTemplate:
        reference = Reference.split(text)
        tag = reference.tag or DEFAULT_TAG
        for resolved in reversed(self._uncommitted().values()):
            if resolved.team == self.team and resolved.matches(Reference(reference.name, tag)):
                return resolved
        await self._wait_for_commits_of(reference)
        name = Name(self.team, reference.name)
        record = self._cache.get(name) if self._cache else None
        if not (record and _build_at(record, tag)):
            record = await (self._cache.read if self._cache else self._read_for)(name)
        if record and (build := _build_at(record, tag)):
            return ResolvedTemplate(record.id, record.name, tag, build, record.team)
        # Pauses and forks leave snapshots that have an id and no template.
        if record is None and is_id(reference.name) and tag == DEFAULT_TAG:
            with suppress(NotFound), Pins() as pins:
                snapshot = await self._snapshots.load(reference.name, pins)
                if snapshot.team == self.team and snapshot.volume_id is None:
                    return self._resolved(_build_of(snapshot), None)
        raise _not_found(text)

    async def open(self, snapshot_id: str, pins: Pins) -> Snapshot:
        snapshot = await self._snapshots.load(snapshot_id, pins)
        self._snapshots.keep(snapshot)
        return snapshot

    async def find(self, reference: Reference) -> TemplateRecord | None:
        """Read a template's record. A deleted template is found too, without tags."""
        await self._wait_for_commits_of(reference)
        return await self._read(reference.name)

    def id_of(self, reference: Reference) -> str:
        """The id that this team's template of that name has, or would have."""
        return reference.id_in(self.team)

    async def _read_for(self, name: Name) -> TemplateRecord | None:
        return await self.of(name.team)._read(name.text)

    async def _read(self, name: str) -> TemplateRecord | None:
        row = await self._templates.get(self.id_of(Reference(name)))
        if row is None and is_id(name):
            row = await self._templates.get(name)
        found = self._as_seen(row.record) if row else None
        return found if found and found.tags else await self._public.find(name, self.team) or found

    def _as_seen(self, record: TemplateRecord) -> TemplateRecord | None:
        return record if record.team == self.team else self._public.view(record)

    async def _update(
        self, template_id: str, change: Callable[[TemplateRecord | None], TemplateRecord]
    ) -> TemplateRecord:
        """Change a template's record, and see to it that no node goes by a tag as it was."""
        outdates = is_new = False

        def apply(old: TemplateRecord | None) -> TemplateRecord:
            nonlocal outdates, is_new
            if old and old.team != self.team:
                raise Forbidden(
                    f"template {template_id} is public, and only its team may change it"
                )
            new = change(old)
            is_new |= not (old and old.tags)
            outdates |= any(new.tags.get(tag) != x for tag, x in (old.tags if old else {}).items())
            outdates |= bool(old and old.public_tags.keys() - new.public_tags.keys())
            return new

        updated = await self._templates.update(template_id, apply)
        if is_new and updated.name:
            outdates |= await self._public.find(updated.name, self.team) is not None
        if outdates and self._cache:
            await self._cache.announce_change(template_id)
        return updated

    async def get(self, text: str) -> TemplateRecord:
        """Read a template that must exist, and must have the tag if one is named."""
        reference = Reference.split(text)
        record = await self.find(reference)
        if record is None or not any(
            resolved.matches(reference) for resolved in ResolvedTemplate.all_of(record)
        ):
            raise _not_found(text)
        return record

    async def publish(
        self,
        snapshot: Snapshot,
        reference: Reference | None,
        *,
        tags: Sequence[str] = (),
        build_id: str | None = None,
        startup: Startup | None = None,
    ) -> ResolvedTemplate:
        """Commit the snapshot, and only then let the name and all its tags appear or move."""
        build = _build_of(snapshot).replace(startup=startup)
        if build_id:  # Its snapshot may be an old one, from the cache.
            build = build.replace(id=build_id, created_at=time.time())
        resolved = self._resolved(build, reference, *tags[:1])
        await self._wait_for_commits(resolved.template_id)
        await self._write(snapshot, resolved, tags or [resolved.tag])
        return resolved

    async def publish_over(
        self, expected: Build | None, snapshot: Snapshot, reference: Reference, recipe: str
    ) -> None:
        """Publish a template that aenv made. Raises `Conflict` unless the name is at `expected`."""
        build = _build_of(snapshot).replace(recipe=recipe, startup=Startup())
        resolved = self._resolved(build, reference)
        await self._write(snapshot, resolved, [resolved.tag], only_over=(expected, build))

    async def publish_sealed(
        self, snapshot: Snapshot, reference: Reference | None
    ) -> ResolvedTemplate:
        """Publish in the background. The name resolves here at once, and elsewhere on commit."""
        if self._snapshots.commit_queue.is_full:
            return await self.publish(snapshot, reference)
        resolved = self._resolved(_build_of(snapshot), reference)
        earlier = self._uncommitted(resolved.template_id)

        async def write_in_order() -> None:
            for done in earlier:
                await done.wait()
            await self._write(snapshot, resolved, [resolved.tag])

        what = f"snapshot {resolved.reference}"
        named = _with_tags(_new_template(resolved), [resolved.tag], resolved.build)
        done = self._snapshots.commit_queue.add(what, snapshot, write_in_order, template=named)
        for finished in self._pending.keys() - self._uncommitted().keys():
            del self._pending[finished]
        self._pending[done] = resolved
        return resolved

    def pending_ids(self) -> set[str]:
        """List the templates that have a sealed snapshot which is not in the store yet."""
        return {resolved.template_id for resolved in self._uncommitted().values()}

    def _uncommitted(self, template_id: str | None = None) -> dict[trio.Event, ResolvedTemplate]:
        """The pending names of one template, or of all, each by the event of its commit."""
        return {
            done: resolved
            for done, resolved in self._pending.items()
            if not done.is_set() and template_id in (None, resolved.template_id)
        }

    async def _wait_for_commits_of(self, reference: Reference) -> None:
        if self._uncommitted():
            await self._wait_for_commits(self.id_of(reference))
            await self._wait_for_commits(reference.name)

    async def _wait_for_commits(self, template_id: str | None = None) -> None:
        error = Unavailable("a sealed snapshot has yet to reach the store")
        with time_limit(COMMIT_TIMEOUT, error):
            for done, resolved in self._uncommitted(template_id).items():
                if resolved.team == self.team:
                    await done.wait()

    def _resolved(
        self, build: Build, reference: Reference | None, tag: str | None = None
    ) -> ResolvedTemplate:
        if reference is None:
            return ResolvedTemplate(build.snapshot_id, None, tag or DEFAULT_TAG, build, self.team)
        tag = tag or reference.tag or DEFAULT_TAG
        return ResolvedTemplate(self.id_of(reference), reference.name, tag, build, self.team)

    async def _write(
        self,
        snapshot: Snapshot,
        resolved: ResolvedTemplate,
        tags: Sequence[str],
        only_over: Collection[Build | None] = (),
    ) -> None:
        await self._snapshots.commit(snapshot)
        self._snapshots.keep(snapshot)

        def add(old: TemplateRecord | None) -> TemplateRecord:
            if old is None or not old.tags:
                old = _new_template(resolved)
            if only_over and old.tags.get(resolved.tag) not in only_over:
                raise Conflict(f"{resolved.reference} was published by another meanwhile")
            return _with_tags(old, tags, resolved.build)

        await self._update(resolved.template_id, add)
        await self._snapshots.confirm(snapshot)

    async def add_tags(self, target: str, tags: Sequence[str]) -> Build:
        wanted = Reference.split(target).tag or DEFAULT_TAG
        build: Build | None = None

        def add(old: TemplateRecord | None) -> TemplateRecord:
            nonlocal build
            if old is None or (build := _build_at(old, wanted)) is None:
                raise _not_found(target)
            return _with_tags(old, tags, build)

        await self._update((await self.get(target)).id, add)
        assert build is not None
        return build

    async def remove_tags(self, text: str, tags: Collection[str] | None) -> TemplateRecord:
        """Remove these tags, or all for None, and return the rest. Sandboxes are not affected."""

        def remove(old: TemplateRecord | None) -> TemplateRecord:
            if old is None:
                raise _not_found(text)
            return self._without_tags(old, old.tags if tags is None else tags)

        return await self._update((await self.get(text)).id, remove)

    async def delete_labelled(self, labels: Set[tuple[str, str]]) -> Sequence[ResolvedTemplate]:
        """Remove each tag whose snapshot has these labels, and return those that were removed."""

        def matching(template: TemplateRecord) -> list[ResolvedTemplate]:
            tags = ResolvedTemplate.all_of(template) if template.team == self.team else []
            return [each for each in tags if labels <= each.build.metadata.items()]

        async def remove_from(template: TemplateRecord) -> list[ResolvedTemplate]:
            removed: list[ResolvedTemplate] = []

            def remove(old: TemplateRecord | None) -> TemplateRecord:
                # Chosen again, since another run may have moved a tag meanwhile.
                removed[:] = matching(old or template)
                return self._without_tags(old or template, {each.tag for each in removed})

            await self._update(template.id, remove)
            return removed

        calls = (partial(remove_from, each) for each in await self.list() if matching(each))
        return [*chain(*await gather(calls, limit=MAX_CONCURRENT_READS))]

    def _without_tags(self, template: TemplateRecord, tags: Collection[str]) -> TemplateRecord:
        self.evict([build.snapshot_id for tag, build in template.tags.items() if tag in tags])
        return template.replace(tags={x: y for x, y in template.tags.items() if x not in tags})

    async def delete(self, text: str) -> TemplateRecord:
        """Delete one tag, or the whole template if no tag is named."""
        tag = Reference.split(text).tag
        if tag and is_build_id(tag):
            raise InvalidRequest("a build is deleted by removing its tags")
        return await self.remove_tags(text, [tag] if tag else None)

    async def set_public(self, text: str, public: bool) -> TemplateRecord:
        """Let every team start from a template, or only its own."""

        def change(old: TemplateRecord | None) -> TemplateRecord:
            if old is None:
                raise _not_found(text)
            return old.replace(public=public)

        return await self._update((await self.get(text)).id, change)

    def public_name(self, template: TemplateRecord) -> str | None:
        """The name by which other teams know one of this team's public templates."""
        seen = self._public.view(template) if template.team == self.team else template
        return seen.name if seen else None

    async def list(self) -> list[TemplateRecord]:
        """List the team's templates, and the public ones whose names those leave free."""
        await self._wait_for_commits()
        seen = (self._as_seen(row.record) for row in await self._templates.scan())
        found = [record for record in seen if record and record.tags]
        taken = {record.name for record in found if record.team == self.team} - {None}
        return [record for record in found if record.team == self.team or record.name not in taken]


def _not_found(text: str) -> NotFound:
    return NotFound(f"template {text!r} was not found")


def _new_template(first: ResolvedTemplate) -> TemplateRecord:
    return TemplateRecord(
        id=first.template_id, team=first.team, name=first.name, created_at=time.time(), tags={}
    )


def _build_at(template: TemplateRecord, tag: str) -> Build | None:
    """Find a build by its tag, or by its id as long as it has a tag."""
    by_id = (build for build in template.tags.values() if build.id == tag)
    return template.tags.get(tag) or next(by_id, None)


def _with_tags(template: TemplateRecord, tags: Sequence[str], build: Build) -> TemplateRecord:
    merged = template.tags | dict.fromkeys(tags, build)
    if len(merged) > MAX_TAGS:
        raise InvalidRequest(f"template {template.name} cannot have more than {MAX_TAGS} tags")
    return template.replace(tags=merged)


def _build_of(snapshot: Snapshot) -> Build:
    return Build(
        id=str(uuid.uuid4()),
        snapshot_id=snapshot.id,
        created_at=snapshot.created_at,
        parent=snapshot.parent,
        sandbox_id=snapshot.sandbox_id,
        cpus=snapshot.guest.cpus,
        memory=snapshot.guest.memory,
        disk_size=snapshot.disk.size,
        metadata=snapshot.metadata,
    )
