"""What a registry and an upload have in common."""

from contextlib import AbstractAsyncContextManager
from typing import Protocol

from aenv.template.images.formats import Descriptor, Image


class Source(Protocol):
    async def describe(self) -> Image: ...

    def stream(self, blob: Descriptor) -> AbstractAsyncContextManager[int]:
        """The reading end of a pipe, which is fed during the block."""
