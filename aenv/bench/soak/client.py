"""The soak's requests. Each goes through a node that is picked at random."""

import random
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import httpx
from e2b import Sandbox

from aenv.bench.node import BenchNode, require_all
from aenv.bench.soak.cluster import Cluster

LIFETIME = 86_400
REQUEST_TIMEOUT = 120.0

T = TypeVar("T")


class Client:
    """Tags its sandboxes with its name, so that it can find those whose ids it never learned."""

    def __init__(self, cluster: Cluster, name: str, rng: random.Random) -> None:
        self._cluster = cluster
        self._name = name
        self._rng = rng

    async def create(self, template: str | None) -> str:
        tag = {"client": self._name}
        sandbox = await self.sdk(Sandbox.create, template, timeout=LIFETIME, metadata=tag)
        return sandbox.sandbox_id

    async def fork(self, sandbox_id: str, count: int) -> list[str]:
        children = await self.sdk(Sandbox.fork, sandbox_id, count=count, timeout=LIFETIME)
        return [child.sandbox_id for child in require_all(children)]

    async def connect(self, sandbox_id: str, work: Callable[[Sandbox], T]) -> T:
        """Connect to a sandbox, which resumes it if it is paused, and call `work` on it."""
        connect = partial(Sandbox.connect, sandbox_id, timeout=LIFETIME)
        return await self.sdk(lambda **options: work(connect(**options)))

    async def own_sandboxes(self) -> list[str]:
        reply = await self.http("GET", f"/v2/sandboxes?metadata=client%3D{self._name}")
        return [each["sandboxID"] for each in reply.raise_for_status().json()]

    async def sdk(self, function: Callable[..., T], *args: object, **keywords: object) -> T:
        node = self._any_node()
        # The SDK's retries would hide failures from the model.
        options = node.options | {"request_timeout": REQUEST_TIMEOUT, "retries": 0}
        return await node.call(function, *args, **keywords, **options)

    async def http(self, method: str, path: str, **body: object) -> httpx.Response:
        """Make a plain request, for a route or a field that the SDK lacks."""
        api = self._any_node().api
        return await api.request(method, path, json=body or None, timeout=REQUEST_TIMEOUT)

    def _any_node(self) -> BenchNode:
        return self._rng.choice(self._cluster.nodes)
