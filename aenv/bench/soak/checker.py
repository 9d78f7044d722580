"""Compares the cluster's sandboxes, snapshots and volumes with the model."""

import logging
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import trio
from e2b import Sandbox, SandboxNotFoundException, Volume
from e2b.exceptions import SandboxNotRunningException

from aenv.bench.soak import guest_probe
from aenv.bench.soak.client import Client
from aenv.bench.soak.cluster import Cluster
from aenv.bench.soak.model import (
    WRITTEN,
    Contents,
    Loss,
    Model,
    VolumeModel,
    Worker,
    check_fallback,
    check_volume,
)

# Far longer than it takes to revoke a lease. What has no answer by then is lost.
RETRY_TIMEOUT = 180.0
RETRY_DELAY = 0.5

T = TypeVar("T")

log = logging.getLogger(__name__)


async def attempt(kind: str, operation: Callable[[], Awaitable[object]], cluster: Cluster) -> bool:
    """Return whether an operation was acknowledged. It may fail only around a fault."""
    began, report = trio.current_time(), cluster.report
    try:
        await operation()
    except Exception as error:  # The SDK has errors of many unrelated kinds.
        log.info("%s failed: %r", kind, error)
        if isinstance(error, Loss) or cluster.was_healthy_since(began):
            report.record_loss(f"{kind} failed for no good reason: {error!r}")
        report.cut_off[kind] += 1
        return False
    report.acknowledged[kind] += 1
    return True


class Checker:
    def __init__(self, model: Model, client: Client, cluster: Cluster) -> None:
        self._model = model
        self._client = client
        self._cluster = cluster
        self._report = cluster.report

    async def poll_state(self, sandbox_id: str) -> str | None:
        """Return a sandbox's state, or None if it has ended or its node is unavailable."""
        began = trio.current_time()
        with self._recording_losses(sandbox_id):
            try:
                return await self._get_state(sandbox_id)
            except Loss:
                raise
            except Exception as error:  # `check_and_kill` will retry until it answers.
                self._check_failure(f"sandbox {sandbox_id}", error, began)
                await trio.sleep(RETRY_DELAY)
        return None

    async def compare(self, sandbox_id: str, *, resume: bool = True) -> None:
        """Compare a sandbox with the model: its state, and then its memory and disk."""
        with self._recording_losses(sandbox_id):
            await self._retry(f"sandbox {sandbox_id}", partial(self._compare, sandbox_id, resume))

    async def call(self, sandbox_id: str, work: Callable[[Sandbox], T]) -> T:
        """Call a running sandbox. If it is said to be gone, it must stay so."""
        try:
            return await self._client.call(sandbox_id, work)
        except (SandboxNotFoundException, SandboxNotRunningException) as error:
            log.info("sandbox %s is said to be gone: %s", sandbox_id, error)
            self._model.sandboxes[sandbox_id].was_called_gone = True
            raise

    async def check_and_kill(self, sandbox_id: str) -> None:
        await self.compare(sandbox_id)
        if sandbox_id in self._model.sandboxes:
            with self._recording_losses(sandbox_id), self._model.killing(sandbox_id):
                await self._kill(sandbox_id)

    async def check_and_delete_snapshot(self, snapshot_id: str) -> None:
        """Restore a snapshot before deleting it, so that every acknowledged one is checked."""
        with self._recording_losses(None):
            expected = self._model.snapshots[snapshot_id].contents
            self._model.forget_snapshot(snapshot_id)
            if (found := await self._contents_of(snapshot_id)) != expected:
                raise Loss(f"snapshot {snapshot_id} holds {found}, not {expected}")
            delete = partial(self._client.sdk, Sandbox.delete_snapshot, snapshot_id)
            await self._retry(f"the deletion of snapshot {snapshot_id}", delete)

    async def compare_volume(self, volume: VolumeModel) -> None:
        """Compare what content calls read with the model."""
        with self._recording_losses(None):
            began, download = trio.current_time(), partial(self._client.download, volume.id)
            contents = await self._retry(f"volume {volume.id}", download)
            self._report.volume_comparisons += 1
            is_calm = self._cluster.was_healthy_since(began)
            self._model.observe_download(volume, contents, is_calm=is_calm)

    async def check_and_delete_volume(self, volume: VolumeModel, template: str) -> None:
        """Mount each named version before the deletion, and the newest as a writer."""
        if volume.writer:
            await self.check_and_kill(volume.writer)
        self._model.volume = None
        expected = {f"{volume.id}@{x}": {contents} for x, contents in volume.versions.items()}
        with self._recording_losses(None):
            for name, possible in (expected | {volume.id: volume.contents}).items():
                found = await self._retry(f"volume {name}", partial(self._mount, template, name))
                check_volume(name, found[WRITTEN:], possible)
            delete = partial(self._client.sdk, Volume.destroy, volume.id)
            await self._retry(f"the deletion of volume {volume.id}", delete)

    async def kill_untracked(self) -> None:
        """Kill the sandboxes whose create or fork was cut off, but took effect."""
        with self._recording_losses(None):
            for sandbox_id in await self._retry("the list", self._client.own_sandboxes):
                if sandbox_id not in self._model.sandboxes:
                    await self._kill(sandbox_id)
                    self._model.observe_listed(sandbox_id)

    @contextmanager
    def _recording_losses(self, sandbox_id: str | None) -> Iterator[None]:
        """Report a `Loss`, and let the soak go on without that sandbox."""
        try:
            yield
        except Loss as loss:
            self._report.record_loss(loss)
            self._model.forget_sandbox(sandbox_id or "")

    async def _compare(self, sandbox_id: str, resume: bool) -> None:
        if sandbox_id not in self._model.sandboxes or not await self._get_state(sandbox_id):
            return
        if self._model.sandboxes[sandbox_id].states != {"running"}:
            if not resume:
                return
            with self._model.resuming(sandbox_id):
                await self._client.connect(sandbox_id)
            if not await self._get_state(sandbox_id):
                return
        contents = await self.call(sandbox_id, guest_probe.read)
        self._count(contents)
        self._model.observe_contents(sandbox_id, contents)
        hosts = [node for node in self._cluster.nodes if sandbox_id in node.vmms().values()]
        if len(hosts) > 1:
            raise Loss(f"sandbox {sandbox_id} runs on two nodes")
        number = self._cluster.worker_number(sandbox_id)
        self._report.by_worker.update(f"{node.home.name}/{number}" for node in hosts)

    async def _get_state(self, sandbox_id: str) -> str | None:
        deaths_before = len(self._cluster.deaths)
        reply = await self._client.http("GET", f"/sandboxes/{sandbox_id}")
        if reply.status_code == 404:
            await self._check_end(sandbox_id, reply.json())
            return None
        found = reply.raise_for_status().json()
        worker = Worker(found["nodeID"], self._cluster.worker_number(sandbox_id))
        self._model.observe_state(sandbox_id, found["state"], worker, deaths_before)
        self._model.observe_deadline(sandbox_id, found["endAt"], found["lifecycle"]["onTimeout"])
        modes = (mount["mode"] for mount in found["volumeMounts"])
        self._model.observe_mount(sandbox_id, next(modes, None))
        return str(found["state"])

    async def _check_end(self, sandbox_id: str, notice: dict[str, Any]) -> None:
        log.info("%s", notice["message"])
        lost = self._model.observe_end(sandbox_id, notice.get("endReason"))
        if "killed" in lost.states:
            return
        self._report.ended_with_node += 1
        self._report.writers_ended_with_node += lost.mount_mode == "rw"
        if snapshot_id := notice.get("lastSnapshotID"):
            contents = await self._contents_of(snapshot_id)
            check_fallback(sandbox_id, lost, contents)
            self._report.last_snapshots_restored += contents is not None

    async def _contents_of(self, snapshot_id: str) -> Contents | None:
        """Restore a snapshot and read it. Returns None if there is no such snapshot."""

        async def restore() -> Contents | None:
            if (await self._client.http("GET", f"/snapshots/{snapshot_id}")).status_code == 404:
                return None
            return await self._read_new_sandbox(snapshot_id)

        return await self._retry(f"snapshot {snapshot_id}", restore)

    async def _mount(self, template: str, volume: str) -> Contents:
        await self.kill_untracked()  # One of them may hold the volume.
        return await self._read_new_sandbox(template, volume)

    async def _read_new_sandbox(self, template: str, volume: str | None = None) -> Contents:
        sandbox_id = await self._client.create(template, volume)
        contents = await self._client.call(sandbox_id, guest_probe.read)
        await self._kill(sandbox_id)
        self._count(contents)
        return contents

    async def _kill(self, sandbox_id: str) -> None:
        kill = partial(self._client.sdk, Sandbox.kill, sandbox_id)
        await self._retry(f"the kill of sandbox {sandbox_id}", kill)

    def _count(self, contents: Contents) -> None:
        sizes = [guest_probe.size_of(digest) for digest in contents]
        self._report.comparisons += 1
        self._report.volume_comparisons += len(contents) > WRITTEN
        self._report.memory_bytes_checked += sum(sizes[:1])
        self._report.disk_bytes_checked += sum(sizes[1:])

    async def _retry(self, subject: str, ask: Callable[[], Awaitable[T]]) -> T:
        deadline, is_reported = trio.current_time() + RETRY_TIMEOUT, False
        while True:
            began = trio.current_time()
            try:
                return await ask()
            except Loss:
                raise
            except Exception as error:  # The SDK has errors of many unrelated kinds.
                if trio.current_time() > deadline:
                    raise Loss(f"{subject} failed for {RETRY_TIMEOUT:.0f} s: {error!r}") from error
                is_reported = is_reported or self._check_failure(subject, error, began)
            await trio.sleep(RETRY_DELAY)

    def _check_failure(self, subject: str, error: Exception, began: float) -> bool:
        """Report a failure that no fault explains, and return whether this is one."""
        log.debug("%s failed, and is tried again: %r", subject, error)
        if is_loss := self._cluster.was_healthy_since(began):
            self._report.record_loss(f"{subject} failed for no good reason: {error!r}")
        return is_loss
