"""The soak's requests. Each goes through a node that is picked at random."""

import random
from collections.abc import Callable
from typing import Any, TypeVar

import httpx
from e2b import Sandbox

from aenv.bench.node import Subject
from aenv.bench.soak.cluster import Cluster

LIFETIME = 86_400
REQUEST_LIMIT = 120.0

T = TypeVar("T")


class Client:
    """Its sandboxes carry its name, so that it can find those whose ids it never learned."""

    def __init__(self, cluster: Cluster, name: str, chance: random.Random) -> None:
        self._cluster = cluster
        self._name = name
        self._chance = chance

    async def create(self, template: str | None) -> str:
        tag = {"client": self._name}
        sandbox = await self.sdk(Sandbox.create, template, timeout=LIFETIME, metadata=tag)
        return sandbox.sandbox_id

    async def fork(self, sandbox_id: str, count: int) -> list[str]:
        children = await self.sdk(Sandbox.fork, sandbox_id, count=count, timeout=LIFETIME)
        for child in children:
            if isinstance(child, Exception):
                raise child
        return [child.sandbox_id for child in children if isinstance(child, Sandbox)]

    async def inside(self, sandbox_id: str, work: Callable[[Sandbox], T]) -> T:
        """This resumes a paused sandbox."""

        def connect_and_work(**options: Any) -> T:
            return work(Sandbox.connect(sandbox_id, timeout=LIFETIME, **options))

        return await self.sdk(connect_and_work)

    async def own_sandboxes(self) -> list[str]:
        reply = await self.http("GET", f"/v2/sandboxes?metadata=client%3D{self._name}")
        return [each["sandboxID"] for each in reply.raise_for_status().json()]

    async def sdk(self, function: Callable[..., T], *args: object, **keywords: object) -> T:
        node = self._any_node()
        # The SDK's retries would hide failures from the model.
        options = node.options | {"request_timeout": REQUEST_LIMIT, "retries": 0}
        return await node.call(function, *args, **keywords, **options)

    async def http(self, method: str, path: str, **body: object) -> httpx.Response:
        """For what the SDK does not have, or does not tell."""
        api = self._any_node().api
        return await api.request(method, path, json=body or None, timeout=REQUEST_LIMIT)

    def _any_node(self) -> Subject:
        return self._chance.choice(self._cluster.nodes)
