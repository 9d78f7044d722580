"""The SDK's volumes, which here send their content to the node that made them."""

from typing import Self, Unpack

import e2b
from e2b import ApiParams
from e2b.volume.connection_config import VolumeApiParams, VolumeConnectionConfig

from aenv.client.sdk.connection import content_url, with_node


class _OnNode:
    _content_url: str | None = None

    @classmethod
    def _resolve_api_params(cls, **opts: Unpack[ApiParams]) -> ApiParams:
        return with_node(super()._resolve_api_params(**opts))  # type: ignore[misc]

    def _made_with(self, opts: ApiParams) -> Self:
        self._content_url = content_url(self._resolve_api_params(**opts))
        return self

    def _get_volume_config(self, **opts: Unpack[VolumeApiParams]) -> VolumeConnectionConfig:
        opts["api_url"] = opts.get("api_url") or self._content_url
        return super()._get_volume_config(**opts)  # type: ignore[misc, no-any-return]


class Volume(_OnNode, e2b.Volume):
    """A volume on aenv. All of the SDK's methods work, and none defaults to E2B's cloud."""

    @classmethod
    def create(cls, name: str, **opts: Unpack[ApiParams]) -> Self:
        return super().create(name, **opts)._made_with(opts)

    @classmethod
    def connect(cls, volume_id: str, **opts: Unpack[ApiParams]) -> Self:
        return super().connect(volume_id, **opts)._made_with(opts)


class AsyncVolume(_OnNode, e2b.AsyncVolume):
    """As `Volume`, for asyncio."""

    @classmethod
    async def create(cls, name: str, **opts: Unpack[ApiParams]) -> Self:
        return (await super().create(name, **opts))._made_with(opts)

    @classmethod
    async def connect(cls, volume_id: str, **opts: Unpack[ApiParams]) -> Self:
        return (await super().connect(volume_id, **opts))._made_with(opts)
