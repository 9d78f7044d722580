"""Forks a sandbox any number of ways."""

import json
import threading
from itertools import accumulate

from e2b import InvalidArgumentException, RateLimitException

from aenv.client.api import Json
from aenv.client.sdk import calls, copies
from aenv.client.sdk.job import Job, map_concurrently
from aenv.client.sdk.kills import kill_by_id
from aenv.client.sdk.labels import Metadata, merged
from aenv.client.sdk.transport import Api, exception_for

# What one request may have.
MAX_IN_CLUSTER, MAX_ON_LONE_NODE = 1024, 100
MAX_METADATA_SIZE = 1000 << 10

Child = Json | Exception


class Fork(Job[list[Child]]):
    """One request forks as many children as it may. The others start from that fork's snapshot.

    Where that would lose settings, they are further forks, and so begin a moment later.
    """

    def __init__(
        self,
        api: Api,
        source_id: str,
        labels: list[Metadata],
        timeout: int | None,
        is_closed: threading.Event | None = None,
    ) -> None:
        super().__init__()
        self.is_closed = is_closed or self.is_closed
        self._api = api
        self._source_id = source_id
        self._labels = labels
        self._timeout = timeout
        self._children: list[Child] = []
        self._most = MAX_IN_CLUSTER
        self._no_room: RateLimitException | None = None

    def run(self) -> list[Child]:
        with self.starting():
            self._fork_next()
            try:
                self._start_the_rest()
            except Exception as error:  # The caller must learn of those that did start.
                self._children += [error] * len(self._remaining)
        return self._children

    def kill(self) -> None:
        kill_by_id(self._api, [child["sandboxID"] for child in started(self._children)])

    @property
    def _remaining(self) -> list[Metadata]:
        return self._labels[len(self._children) :]

    def _fork_next(self) -> None:
        sizes = accumulate(len(json.dumps(each)) + 2 for each in self._remaining[: self._most])
        batch = self._remaining[: max(1, sum(size <= MAX_METADATA_SIZE for size in sizes))]
        body = {"count": len(batch), "timeout": self._timeout}
        call = calls.on_sandbox(
            "POST", self._source_id, "/fork", **body, metadata=batch if any(batch) else None
        )
        try:
            results = self._api.send(call, retry=False)
        except InvalidArgumentException:
            if len(batch) <= MAX_ON_LONE_NODE:
                raise
            self._most = MAX_ON_LONE_NODE
            self._fork_next()
            return
        for result in results:
            error = result.get("error")
            child = exception_for(error["code"], error["message"]) if error else result["sandbox"]
            self._children.append(self._noting_room(child))

    def _start_the_rest(self) -> None:
        if not self._remaining:
            return
        self._require_room()
        source = self._api.send(calls.describe(self._source_id))
        siblings = started(self._children)
        if siblings and not copies.has_hidden_settings(source):
            snapshot_id = siblings[0]["parentSnapshotID"]
            self._children += map_concurrently(
                lambda labels: self._create(snapshot_id, source, labels), self._remaining
            )
        while self._remaining:
            self._require_room()
            self._fork_next()

    def _create(self, snapshot_id: str, source: Json, labels: Metadata) -> Child:
        fields = {"timeout": self._timeout, "metadata": merged(source["metadata"], labels)}
        try:
            self._require_room()
            return copies.create_from_capture(
                self._api, snapshot_id, copies.settings_of(source) | fields
            )
        except Exception as error:  # Each child fails by itself.
            return self._noting_room(error)

    def _noting_room(self, child: Child) -> Child:
        if isinstance(child, RateLimitException):
            self._no_room = child
        return child

    def _require_room(self) -> None:
        """After one refusal, each further request would only wait for its own."""
        self.require_open()
        if self._no_room:
            raise self._no_room.with_traceback(None)


def started(children: list[Child]) -> list[Json]:
    return [child for child in children if not isinstance(child, Exception)]


def require_all(children: list[Child]) -> list[Json]:
    """Raise the first failure, preferring one that waiting for room would not cure."""
    failures = [child for child in children if isinstance(child, Exception)]
    if failures:
        raise min(failures, key=lambda error: isinstance(error, RateLimitException))
    return started(children)
