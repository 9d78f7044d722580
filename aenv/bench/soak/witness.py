"""A user with one sandbox, which is put in the way of each fault so that none hits nothing."""

from collections.abc import Awaitable, Callable
from functools import partial

import trio
from e2b import Sandbox

from aenv.bench.node import BenchNode
from aenv.bench.soak import guest_probe
from aenv.bench.soak.checker import RETRY_DELAY, RETRY_TIMEOUT, attempt
from aenv.bench.soak.client import LIFETIME
from aenv.bench.soak.model import WRITTEN, Loss, Worker
from aenv.bench.soak.volume_user import VolumeUser


class Witness(VolumeUser):
    sandbox_id: str

    async def prepare(self) -> Worker | None:
        """Have a running writer hold what no snapshot or version does. Returns where it runs."""
        while not self._cluster.report.is_full:
            if (volume := await self._usable_volume()) and not volume.writer:
                await self._perform("mount rw", partial(self._mount, volume, "rw"), None)
            elif volume and volume.writer:
                self.sandbox_id = volume.writer
                await self._do("write to a volume", partial(self._change, WRITTEN))
                await self._do("commit a volume", lambda _: self._name_version(volume))
                await self._do("write to a volume", partial(self._change, WRITTEN))
                await self._do("write and sync", partial(self._write, guest_probe.FILES[0]))
                await self._do("change memory", partial(self._change, guest_probe.MEMORY))
                if self._has_sandbox and await self._checker.poll_state(self.sandbox_id):
                    return self._model.sandboxes[self.sandbox_id].worker
            await trio.sleep(RETRY_DELAY)
        return None

    async def pause_and_resume(self) -> None:
        await self._do("pause", self._pause)
        await self._do("resume", self._resume)

    async def write_much(self) -> None:
        write = partial(self._write, guest_probe.FILES[1], size=guest_probe.LARGE_SIZE)
        await self._do("write to a full disk", write)

    async def check_recovery(self) -> None:
        """Show that the sandbox still holds its volume and can be captured whole. Then kill it."""
        if (volume := self._model.volume) and volume.writer:
            await self._perform("mount as a second writer", partial(self._contend, volume), None)
        await self.pause_and_resume()
        await self.clean_up()

    async def try_to_start(self, node: BenchNode) -> str | None:
        """Create and kill a sandbox through a node. Returns the id of the node that it ran on."""
        node_id = None

        async def start() -> None:
            nonlocal node_id
            body = {"templateID": self._template, "metadata": self._client.tag}
            reply = await self._client.request(node, "POST", "/v2/sandboxes", json=body)
            found = reply.raise_for_status().json()
            node_id = found["nodeID"]
            await self._client.sdk(Sandbox.kill, found["sandboxID"])

        await attempt("create on a full disk", start, self._cluster)
        return node_id

    async def ask_fenced(self, node: BenchNode) -> None:
        """Ask the node that ran the sandbox, and has lost its lease, to connect to it."""

        async def connect() -> None:
            path, body = f"/sandboxes/{self.sandbox_id}/connect", {"timeout": LIFETIME}
            reply = await self._client.request(node, "POST", path, json=body)
            if reply.status_code not in (404, 503):
                raise Loss(f"a fenced node answered {reply} for {self.sandbox_id}")

        await attempt("ask a fenced node", connect, self._cluster)

    async def wait_for_end(self) -> bool:
        """Return whether the cluster reports the sandbox as ended, in good time."""
        deadline = trio.current_time() + RETRY_TIMEOUT
        while self._has_sandbox and trio.current_time() < deadline:
            await self._checker.poll_state(self.sandbox_id)
            await trio.sleep(RETRY_DELAY)
        return not self._has_sandbox

    @property
    def _has_sandbox(self) -> bool:
        return self.sandbox_id in self._model.sandboxes

    async def _do(self, kind: str, operation: Callable[[str], Awaitable[None]]) -> None:
        if self._has_sandbox:
            await self._perform(kind, partial(operation, self.sandbox_id), self.sandbox_id)
