"""Starts a group of rollouts: all of them, or none."""

import secrets
from contextlib import suppress

from e2b import RateLimitException, SandboxNotFoundException

from aenv.client.api import Json
from aenv.client.sdk import calls
from aenv.client.sdk.fork import Fork, require_all, started
from aenv.client.sdk.job import Job, map_concurrently
from aenv.client.sdk.kills import kill_by_id, kill_by_label
from aenv.client.sdk.labels import Metadata
from aenv.client.sdk.room import RoomWaiter
from aenv.client.sdk.transport import Api

GROUP_LABEL, INDEX_LABEL = "aenv.group", "rollout"


class Group(Job[list[Json]]):
    """Its rollouts share a random label, by which they and their own forks are killed.

    A group inside another replaces the label, so it kills neither its source nor that one's group.
    """

    def __init__(
        self, api: Api, source_id: str, labels: list[Metadata], timeout: int | None, wait: float
    ) -> None:
        super().__init__()
        self._api = api
        self._source_id = source_id
        self._id = secrets.token_hex(8)
        self._labels = [
            {INDEX_LABEL: str(index), **own, GROUP_LABEL: self._id}
            for index, own in enumerate(labels)
        ]
        self._timeout = timeout
        self._room = RoomWaiter(api, source_id, wait, self.is_closed)

    def run(self) -> list[Json]:
        return self._room.retry(self._start_all, len(self._labels))

    def kill(self) -> None:
        kill_by_label(self._api, GROUP_LABEL, self._id)

    def _start_all(self) -> list[Json]:
        fork = Fork(self._api, self._source_id, self._labels, self._timeout, self.is_closed)
        with self.starting():
            children = fork.run()
            try:
                return require_all(children)
            except RateLimitException:
                # Two groups that each kept a part of the room would wait for each other.
                self._give_back([child["sandboxID"] for child in started(children)])
                raise

    def _give_back(self, sandbox_ids: list[str]) -> None:
        """Kill children that were never used. Ended ones are listed, so they lose their labels."""

        def remove_labels(sandbox_id: str) -> None:
            with suppress(SandboxNotFoundException):
                keys = self._api.send(calls.describe(sandbox_id))["metadata"].keys()
                unlabelled = dict.fromkeys(keys - {GROUP_LABEL})
                self._api.send(calls.set_metadata(sandbox_id, unlabelled))

        map_concurrently(remove_labels, sandbox_ids)
        kill_by_id(self._api, sandbox_ids)
