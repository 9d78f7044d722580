"""Request bodies that are too large to hold, and are used as they arrive."""

from aenv.api.control.downloads import STALL_TIMEOUT
from aenv.api.envd.upload import decoded
from aenv.api.exchange import Exchange
from aenv.errors import InvalidRequest
from aenv.tasks import time_limit

BYTES = "application/octet-stream"


class Upload:
    """A handler's parameter `upload`, from which it reads its body."""

    def __init__(self, exchange: Exchange) -> None:
        self._exchange = exchange
        self.read = decoded(exchange, self._read_raw)

    @property
    def announced_size(self) -> int:
        """Its `Content-Length`, or 0. A body in gzip turns out larger."""
        length = self._exchange.header("content-length")
        return int(length) if length.isdecimal() and len(length) < 20 else 0

    async def _read_raw(self) -> bytes:
        with time_limit(STALL_TIMEOUT, InvalidRequest("the upload has stalled")):
            return await self._exchange.read()
