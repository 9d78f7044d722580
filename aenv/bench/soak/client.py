"""The soak's requests, which go through nodes that are picked at random."""

import random
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import httpx
import trio
from cachetools import LRUCache
from e2b import Sandbox

from aenv.bench.node import BenchNode, require_all
from aenv.bench.soak import guest_probe
from aenv.bench.soak.cluster import Cluster
from aenv.bench.soak.model import Contents

LIFETIME = 86_400
REQUEST_TIMEOUT = 120.0
MAX_HANDLES = 256

T = TypeVar("T")


class Client:
    """Tags its sandboxes with its name, so that it can find those whose ids it never learned."""

    def __init__(
        self, cluster: Cluster, name: str, rng: random.Random, key: str | None = None
    ) -> None:
        """Without a team's `key` it has the administrator's."""
        self._cluster = cluster
        self.tag = {"client": name}
        self._name = name
        self._filter = f"metadata=client%3D{name}"
        self._key = key
        self._rng = rng
        self._handles = LRUCache[str, Sandbox](MAX_HANDLES)

    async def create(self, template: str | None, volume: str | None = None) -> str:
        """Start a sandbox. `volume` is a name as in a mount, so it may give a version or a mode."""
        lifecycle = {"on_timeout": self._rng.choice(["pause", "kill"])}
        create = partial(Sandbox.create, template, timeout=LIFETIME, metadata=self.tag)
        mounts = {guest_probe.MOUNT_PATH: volume} if volume else None
        return self._keep(await self.sdk(create, lifecycle=lifecycle, volume_mounts=mounts))

    async def fork(self, sandbox_id: str, count: int) -> list[str]:
        children = await self.sdk(Sandbox.fork, sandbox_id, count=count, timeout=LIFETIME)
        return [self._keep(child) for child in require_all(children)]

    async def connect(self, sandbox_id: str) -> None:
        """Resume a sandbox if it is paused, and move its deadline."""
        self._keep(await self.sdk(Sandbox.connect, sandbox_id, timeout=LIFETIME))

    async def call(self, sandbox_id: str, work: Callable[[Sandbox], T]) -> T:
        """Use the object that the SDK last gave. A `connect` would hide what a restart broke."""
        handle = self._handles[sandbox_id]
        return await trio.to_thread.run_sync(work, handle, abandon_on_cancel=True)

    async def own_sandboxes(self, state: str = "running,paused") -> list[str]:
        reply = await self.http("GET", f"/v2/sandboxes?state={state}&{self._filter}")
        return [each["sandboxID"] for each in reply.raise_for_status().json()]

    async def kill_all(self) -> None:
        await self.http("DELETE", f"/sandboxes?{self._filter}")

    async def create_volume(self, **fields: object) -> str:
        name = f"{self._name}-{self._rng.getrandbits(48):x}"
        reply = await self.http("POST", "/volumes", name=name, **fields)
        return str(reply.raise_for_status().json()["volumeID"])

    async def upload(self, volume_id: str, part: int, content: bytes) -> None:
        url = guest_probe.upload_url(volume_id, part)
        (await self.request(self._any_node(), "PUT", url, content=content)).raise_for_status()

    async def download(self, volume_id: str) -> Contents:
        """Read a volume's files with content calls. One that is missing counts as empty."""
        digests = []
        for part in guest_probe.VOLUME_FILES:
            reply = await self.http("GET", guest_probe.download_url(volume_id, part))
            content = b"" if reply.status_code == 404 else reply.raise_for_status().content
            digests.append(guest_probe.digest(content))
        return tuple(digests)

    async def sdk(self, function: Callable[..., T], *args: object, **keywords: object) -> T:
        node = self._any_node()
        # The SDK's retries would hide failures from the model.
        options = node.options | {"request_timeout": REQUEST_TIMEOUT, "retries": 0}
        options["api_key"] = self._key or options["api_key"]
        return await node.call(function, *args, **keywords, **options)

    async def http(self, method: str, path: str, **body: object) -> httpx.Response:
        """Make a plain request, for a route or a field that the SDK lacks."""
        return await self.request(self._any_node(), method, path, json=body or None)

    async def request(self, node: BenchNode, method: str, path: str, **body: Any) -> httpx.Response:
        """Ask one particular node. The body is `json` or `content`."""
        key = {"X-API-Key": self._key} if self._key else None
        return await node.api.request(method, path, headers=key, timeout=REQUEST_TIMEOUT, **body)

    def _keep(self, sandbox: Sandbox) -> str:
        self._handles[sandbox.sandbox_id] = sandbox
        return sandbox.sandbox_id

    def _any_node(self) -> BenchNode:
        return self._rng.choice(self._cluster.nodes)
