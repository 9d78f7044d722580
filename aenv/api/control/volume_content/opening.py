"""Opens a volume for one content call, and puts that call's failures in the volume's terms."""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

from aenv.api.control.services import Services
from aenv.config import MIB
from aenv.errors import GuestDiskFull, StorageQuotaExceeded
from aenv.storage.records import VolumeRecord
from aenv.vm.guest.volume_files import OpenVolume


class Room:
    """What a team's quota leaves for one upload."""

    def __init__(self, size: float) -> None:
        self._size = self._left = size

    def require(self, size: int) -> None:
        if size > self._left:
            raise StorageQuotaExceeded(
                f"the upload is over the {self._size / MIB:.1f} MiB that are left of the team's "
                "storage quota; delete volumes or their old versions, or have the quota raised"
            )

    def take(self, size: int) -> None:
        self.require(size)
        self._left -= size


@asynccontextmanager
async def reading(services: Services, volume: VolumeRecord) -> AsyncIterator[OpenVolume]:
    async with services.volume_access.reading(volume) as files, files.opened() as opened:
        yield opened


@asynccontextmanager
async def writing(
    services: Services, volume: VolumeRecord
) -> AsyncIterator[tuple[OpenVolume, Room]]:
    """What the block wrote is committed, unless it fails."""
    with _explaining_full(volume):
        async with (
            services.volume_access.writing(volume) as (files, room),
            files.opened() as opened,
        ):
            yield opened, Room(room)


@contextmanager
def _explaining_full(volume: VolumeRecord) -> Iterator[None]:
    try:
        yield
    except GuestDiskFull as error:
        raise GuestDiskFull(
            f"volume {volume.name!r} is full ({error}); remove files, or grow it beyond "
            f"{volume.newest.size // MIB} MiB with `aenv volume grow`"
        ) from None
