"""The SDK's blocking `Sandbox`, with what aenv adds."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Self, Unpack, overload

import e2b
from e2b import ApiParams

from aenv.client.sdk import calls
from aenv.client.sdk.calls import HasPid, Path, Paths, SnapshotName
from aenv.client.sdk.change_filter import ChangeFilter
from aenv.client.sdk.connection import also_on_class, build, build_each, with_node
from aenv.client.sdk.fork import Fork
from aenv.client.sdk.group import Group
from aenv.client.sdk.job import running
from aenv.client.sdk.judge import DEFAULT_TIMEOUT, Judge, Mode
from aenv.client.sdk.labels import Labels, for_each_child
from aenv.client.sdk.results import Diff, History
from aenv.client.sdk.room import DEFAULT_WAIT
from aenv.client.sdk.transport import Api, translating_errors


class Sandbox(e2b.Sandbox):
    """A sandbox on aenv. All of the SDK's methods work, and none defaults to E2B's cloud."""

    @classmethod
    def get(cls, sandbox_id: str, **opts: Unpack[ApiParams]) -> Self:
        """Return a sandbox by its id. Unlike `connect`, this leaves a paused one paused."""
        api = Api(dict(cls._resolve_api_params(**opts)))
        return build(cls, api.send(calls.describe(sandbox_id)), api.options)

    def set_metadata(self, metadata: Labels, **opts: Unpack[ApiParams]) -> dict[str, str]:
        """Merge labels into the sandbox's, and return them all. None removes one."""
        return self._api(opts).send(calls.set_metadata(self.sandbox_id, metadata))

    def history(
        self, *, limit: int | None = None, after: int | None = None, **opts: Unpack[ApiParams]
    ) -> History:
        """Return what happened in it: the newest `limit` entries with an index over `after`."""
        return self._api(opts).send(calls.history(self.sandbox_id, limit, after))

    @classmethod
    def history_of(
        cls,
        sandbox_id: str,
        *,
        limit: int | None = None,
        after: int | None = None,
        **opts: Unpack[ApiParams],
    ) -> History:
        """As `history`, by id. That is the way to one that has ended, which `get` cannot give."""
        api = Api(dict(cls._resolve_api_params(**opts)))
        return api.send(calls.history(sandbox_id, limit, after))

    def diff(
        self,
        since: SnapshotName | None = None,
        *,
        paths: Paths = (),
        exclude: Paths = (),
        **opts: Unpack[ApiParams],
    ) -> Diff:
        """List what changed on its disk since a snapshot, by default the one that it began as."""
        return self._api(opts).send(calls.diff(self.sandbox_id, since, paths, exclude))

    def patch(
        self,
        since: SnapshotName | None = None,
        *,
        root: Path | None = None,
        paths: Paths = (),
        exclude: Paths = (),
        **opts: Unpack[ApiParams],
    ) -> bytes:
        """Return the diff of what is under `root`, as a patch that `git apply` takes there."""
        call = calls.diff_as("patch", self.sandbox_id, since, paths, exclude, root)
        return self._api(opts).send(call)

    def rollback(
        self,
        snapshot: SnapshotName | None = None,
        *,
        timeout: int | None = None,
        **opts: Unpack[ApiParams],
    ) -> None:
        """Return it to a snapshot, by default the one that it began as. It keeps its id."""
        self._api(opts).send(calls.rollback(self.sandbox_id, snapshot, timeout))

    def kill_tree(self, command: int | HasPid) -> bool:
        """Kill a command, given by its handle or pid, and all that it started.

        Returns False if none of that is left.
        """
        call, http = calls.kill_tree(command), self._envd_api
        with translating_errors(http):
            return call.read(http.send(call.to_request(http)))

    @contextmanager
    def group(
        self,
        count: int | None = None,
        *,
        metadata: Labels | Sequence[Labels] | None = None,
        timeout: int | None = None,
        wait: float = DEFAULT_WAIT,
        **opts: Unpack[ApiParams],
    ) -> Iterator[list[Self]]:
        """Fork rollouts for the length of a block, and kill them however it ends.

        It waits up to `wait` seconds for room for them all. Each gets its index as the label
        `rollout`, and `metadata` as in `fork`.
        """
        api = self._api(opts)
        group = Group(api, self.sandbox_id, for_each_child(count, metadata), timeout, wait)
        with running(group) as rollouts:
            yield [build(type(self), each, api.options) for each in rollouts]

    @contextmanager
    def judge(
        self,
        mode: Mode = "clean",
        *,
        since: SnapshotName | None = None,
        paths: Paths = (),
        exclude: Paths = (),
        protect: Paths = (),
        timeout: int = DEFAULT_TIMEOUT,
        wait: float = DEFAULT_WAIT,
        **opts: Unpack[ApiParams],
    ) -> Iterator[Self]:
        """Yield a copy to score this rollout in, and kill it however the block ends.

        A `clean` copy starts from the task's snapshot, `since`, and gets the rollout's changes
        under `paths`, less those under `exclude`. A change under `protect` raises
        `ChangesRefusedException`. A `fork` has everything, also the rollout's processes.
        """
        api, wanted = self._api(opts), ChangeFilter(paths, exclude, protect)
        with running(Judge(api, self.sandbox_id, mode, since, wanted, timeout, wait)) as copy:
            yield build(type(self), copy, api.options)

    if TYPE_CHECKING:  # The SDK's static form names its own class, though it returns ours.

        @overload  # type: ignore[misc, no-overload-impl]
        def connect(
            self, timeout: int | None = None, *, on_resume: Any = ..., **opts: Unpack[ApiParams]
        ) -> Self: ...

        @overload
        @staticmethod
        def connect(
            sandbox_id: str,
            timeout: int | None = None,
            logger: logging.Logger | None = None,
            *,
            on_resume: Any = ...,
            **opts: Unpack[ApiParams],
        ) -> "Sandbox": ...

    @overload  # type: ignore[misc]
    def fork(
        self,
        timeout: int | None = None,
        count: int | None = None,
        *,
        metadata: Labels | Sequence[Labels] | None = None,
        **opts: Unpack[ApiParams],
    ) -> list[Self | Exception]: ...

    @overload
    @staticmethod
    def fork(
        sandbox_id: str,
        timeout: int | None = None,
        count: int | None = None,
        logger: logging.Logger | None = None,
        *,
        metadata: Labels | Sequence[Labels] | None = None,
        **opts: Unpack[ApiParams],
    ) -> list["Sandbox | Exception"]: ...

    @also_on_class("_cls_fork_sandbox")  # type: ignore[misc]
    def fork(
        self,
        timeout: int | None = None,
        count: int | None = None,
        *,
        metadata: Labels | Sequence[Labels] | None = None,
        **opts: Unpack[ApiParams],
    ) -> list[Self | Exception]:
        """Start any number of copies, and return each, or why it failed, in order.

        `metadata` is merged over the inherited labels: a list has a mapping for each child.
        """
        options = self._api(opts).options
        return self._cls_fork_sandbox(self.sandbox_id, timeout, count, metadata=metadata, **options)

    @classmethod
    def _cls_fork_sandbox(
        cls,
        sandbox_id: str,
        timeout: int | None = None,
        count: int | None = None,
        logger: logging.Logger | None = None,
        *,
        metadata: Labels | Sequence[Labels] | None = None,
        **opts: Unpack[ApiParams],
    ) -> list[Self | Exception]:
        api = Api({**cls._resolve_api_params(**opts), "logger": logger})
        fork = Fork(api, sandbox_id, for_each_child(count, metadata), timeout)
        with running(fork, keep=True) as children:
            return build_each(cls, children, api.options)

    @classmethod
    def _resolve_api_params(cls, **opts: Unpack[ApiParams]) -> ApiParams:
        return with_node(super()._resolve_api_params(**opts))

    def _api(self, opts: ApiParams) -> Api:
        return Api(self.connection_config.get_api_params(**opts))
