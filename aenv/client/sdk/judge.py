"""Starts the sandbox in which a rollout is scored, so that scoring cannot affect the rollout."""

import secrets
from typing import Literal, get_args

from e2b import InvalidArgumentException, NotFoundException, Sandbox, SandboxException

from aenv.client.api import Json
from aenv.client.sdk import calls, connection, copies
from aenv.client.sdk.apply import apply_archive
from aenv.client.sdk.change_filter import ChangeFilter, ChangesRefusedException
from aenv.client.sdk.fork import Fork, require_all
from aenv.client.sdk.job import Job
from aenv.client.sdk.kills import kill_by_label
from aenv.client.sdk.room import RoomWaiter
from aenv.client.sdk.transport import Api, status_of

JUDGE_LABEL, JUDGED_LABEL = "aenv.judge", "aenv.judged"
DEFAULT_TIMEOUT = 3600
EVENTS_SEARCHED = 20

# The rollout's disk is damaged, its diff is over a limit, or the copy's disk is full.
_STATUSES_OF_BAD_CHANGES = 409, 413, 507

Mode = Literal["clean", "fork"]


class Judge(Job[Json]):
    """Its copy has none of the rollout's labels, and ends at its timeout if nobody kills it."""

    def __init__(
        self,
        api: Api,
        rollout_id: str,
        mode: Mode,
        since: calls.SnapshotName | None,
        wanted: ChangeFilter,
        timeout: int,
        wait: float,
    ) -> None:
        super().__init__()
        if mode not in get_args(Mode):
            raise InvalidArgumentException(f"mode must be 'clean' or 'fork', not {mode!r}")
        if mode == "fork" and (since or wanted):
            raise InvalidArgumentException(
                "a fork has every change, so it takes no since, paths, exclude or protect"
            )
        self._api = api
        self._rollout_id = rollout_id
        self._mode = mode
        self._since = calls.reference_of(since)
        self._wanted = wanted
        self._timeout = timeout
        self._labels = {JUDGE_LABEL: secrets.token_hex(8), JUDGED_LABEL: rollout_id}
        self._room = RoomWaiter(api, rollout_id, wait, self.is_closed)

    def run(self) -> Json:
        copy = self._room.retry(self._start, 1)
        if self._mode == "clean":
            self._room.retry(lambda: self._apply_diff(copy), 0)
        return copy

    def kill(self) -> None:
        kill_by_label(self._api, JUDGE_LABEL, self._labels[JUDGE_LABEL])

    def _start(self) -> Json:
        rollout = self._api.send(calls.describe(self._rollout_id))
        fields = copies.settings_of(rollout) | {"metadata": self._labels, "timeout": self._timeout}
        fields |= {"autoPause": False, "autoResume": None}
        with self.starting():
            if self._mode == "clean":
                return self._start_task(rollout, fields)
            if rollout["state"] == "paused":
                return copies.create_from_capture(self._api, self._pause_of(rollout), fields)
            return self._fork(rollout)

    def _fork(self, rollout: Json) -> Json:
        labels = dict.fromkeys(rollout["metadata"]) | self._labels
        (copy,) = require_all(Fork(self._api, self._rollout_id, [labels], self._timeout).run())
        # A fork may pause at its timeout, as the rollout would.
        route = "/paused-retention"
        self._api.send(calls.on_sandbox("PUT", copy["sandboxID"], route, pausedRetentionSeconds=1))
        return copy

    def _pause_of(self, rollout: Json) -> str:
        """The snapshot of a paused rollout. Its record names a `sealed` one only after a while."""
        history = self._api.send(calls.history(self._rollout_id, EVENTS_SEARCHED, None))
        events = [entry for entry in history if entry.type == "event"]
        if events and events[-1].event == "paused" and events[-1].snapshot_id:
            return events[-1].snapshot_id
        return str(rollout["lastSnapshotID"])

    def _start_task(self, rollout: Json, fields: Json) -> Json:
        if self._since:
            return self._create(self._since, rollout, fields)
        if rollout["parentSandboxID"]:
            return copies.create_from_capture(self._api, rollout["parentSnapshotID"], fields)
        try:
            return self._create(rollout["parentSnapshotID"], rollout, fields)
        except NotFoundException:  # Another team's template, such as `base`, starts only by name.
            size = {name: rollout[name] for name in ("cpuCount", "memoryMB")}
            return self._create(rollout["templateID"], rollout, fields | size)

    def _create(self, origin: str, rollout: Json, fields: Json) -> Json:
        if mounts := copies.mounts_missing_from(self._api, origin, rollout):
            fields = fields | {"volumeMounts": mounts}
        return copies.create(self._api, origin, fields)

    def _apply_diff(self, copy: Json) -> None:
        self.require_open()
        paths, exclude = self._wanted.paths_to_fetch, self._wanted.paths_to_skip
        archive = calls.diff_as("tar", self._rollout_id, self._since, paths, exclude)
        sandbox = connection.build(Sandbox, copy, self._api.options)
        try:
            with self._api.stream(archive) as chunks:
                apply_archive(chunks, sandbox, copy["parentSnapshotID"], self._wanted)
        except SandboxException as error:
            if status_of(error) not in _STATUSES_OF_BAD_CHANGES:
                raise
            raise ChangesRefusedException(f"the changes cannot be applied: {error}") from error
