"""The SDK's `AsyncSandbox`, with what aenv adds."""

import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Any, Self, Unpack, overload

import e2b
from e2b import ApiParams

from aenv.client.sdk import calls
from aenv.client.sdk.calls import HasPid, Path, Paths, SnapshotName
from aenv.client.sdk.change_filter import ChangeFilter
from aenv.client.sdk.connection import also_on_class, build, build_each, with_node
from aenv.client.sdk.fork import Fork
from aenv.client.sdk.group import Group
from aenv.client.sdk.job import running_async
from aenv.client.sdk.judge import DEFAULT_TIMEOUT, Judge, Mode
from aenv.client.sdk.labels import Labels, for_each_child
from aenv.client.sdk.results import Diff, History
from aenv.client.sdk.room import DEFAULT_WAIT
from aenv.client.sdk.transport import Api, translating_errors


class AsyncSandbox(e2b.AsyncSandbox):
    """`Sandbox` for asyncio. Its methods are described there."""

    @classmethod
    async def get(cls, sandbox_id: str, **opts: Unpack[ApiParams]) -> Self:
        api = Api(dict(cls._resolve_api_params(**opts)))
        return build(cls, await api.send_async(calls.describe(sandbox_id)), api.options)

    async def set_metadata(self, metadata: Labels, **opts: Unpack[ApiParams]) -> dict[str, str]:
        return await self._api(opts).send_async(calls.set_metadata(self.sandbox_id, metadata))

    async def history(
        self, *, limit: int | None = None, after: int | None = None, **opts: Unpack[ApiParams]
    ) -> History:
        return await self._api(opts).send_async(calls.history(self.sandbox_id, limit, after))

    @classmethod
    async def history_of(
        cls,
        sandbox_id: str,
        *,
        limit: int | None = None,
        after: int | None = None,
        **opts: Unpack[ApiParams],
    ) -> History:
        api = Api(dict(cls._resolve_api_params(**opts)))
        return await api.send_async(calls.history(sandbox_id, limit, after))

    async def diff(
        self,
        since: SnapshotName | None = None,
        *,
        paths: Paths = (),
        exclude: Paths = (),
        **opts: Unpack[ApiParams],
    ) -> Diff:
        return await self._api(opts).send_async(calls.diff(self.sandbox_id, since, paths, exclude))

    async def patch(
        self,
        since: SnapshotName | None = None,
        *,
        root: Path | None = None,
        paths: Paths = (),
        exclude: Paths = (),
        **opts: Unpack[ApiParams],
    ) -> bytes:
        call = calls.diff_as("patch", self.sandbox_id, since, paths, exclude, root)
        return await self._api(opts).send_async(call)

    async def rollback(
        self,
        snapshot: SnapshotName | None = None,
        *,
        timeout: int | None = None,
        **opts: Unpack[ApiParams],
    ) -> None:
        await self._api(opts).send_async(calls.rollback(self.sandbox_id, snapshot, timeout))

    async def kill_tree(self, command: int | HasPid) -> bool:
        call, http = calls.kill_tree(command), self._envd_api
        with translating_errors(http):
            return call.read(await http.send(call.to_request(http)))

    @asynccontextmanager
    async def group(
        self,
        count: int | None = None,
        *,
        metadata: Labels | Sequence[Labels] | None = None,
        timeout: int | None = None,
        wait: float = DEFAULT_WAIT,
        **opts: Unpack[ApiParams],
    ) -> AsyncIterator[list[Self]]:
        api = self._api(opts)
        group = Group(api, self.sandbox_id, for_each_child(count, metadata), timeout, wait)
        async with running_async(group) as rollouts:
            yield [build(type(self), each, api.options) for each in rollouts]

    @asynccontextmanager
    async def judge(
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
    ) -> AsyncIterator[Self]:
        api, wanted = self._api(opts), ChangeFilter(paths, exclude, protect)
        async with running_async(
            Judge(api, self.sandbox_id, mode, since, wanted, timeout, wait)
        ) as copy:
            yield build(type(self), copy, api.options)

    if TYPE_CHECKING:  # The SDK's static form names its own class, though it returns ours.

        @overload  # type: ignore[misc, no-overload-impl]
        async def connect(
            self, timeout: int | None = None, *, on_resume: Any = ..., **opts: Unpack[ApiParams]
        ) -> Self: ...

        @overload
        @staticmethod
        async def connect(
            sandbox_id: str,
            timeout: int | None = None,
            logger: logging.Logger | None = None,
            *,
            on_resume: Any = ...,
            **opts: Unpack[ApiParams],
        ) -> "AsyncSandbox": ...

    @overload  # type: ignore[misc]
    async def fork(
        self,
        timeout: int | None = None,
        count: int | None = None,
        *,
        metadata: Labels | Sequence[Labels] | None = None,
        **opts: Unpack[ApiParams],
    ) -> list[Self | Exception]: ...

    @overload
    @staticmethod
    async def fork(
        sandbox_id: str,
        timeout: int | None = None,
        count: int | None = None,
        logger: logging.Logger | None = None,
        *,
        metadata: Labels | Sequence[Labels] | None = None,
        **opts: Unpack[ApiParams],
    ) -> list["AsyncSandbox | Exception"]: ...

    @also_on_class("_cls_fork_sandbox")  # type: ignore[misc]
    async def fork(
        self,
        timeout: int | None = None,
        count: int | None = None,
        *,
        metadata: Labels | Sequence[Labels] | None = None,
        **opts: Unpack[ApiParams],
    ) -> list[Self | Exception]:
        options = self._api(opts).options
        return await self._cls_fork_sandbox(
            self.sandbox_id, timeout, count, metadata=metadata, **options
        )

    @classmethod
    async def _cls_fork_sandbox(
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
        async with running_async(fork, keep=True) as children:
            return build_each(cls, children, api.options)

    @classmethod
    def _resolve_api_params(cls, **opts: Unpack[ApiParams]) -> ApiParams:
        return with_node(super()._resolve_api_params(**opts))

    def _api(self, opts: ApiParams) -> Api:
        return Api(self.connection_config.get_api_params(**opts))
