"""Converts an image into a bootable snapshot, reusing the layers that the store already has."""

import math
import re
from collections.abc import AsyncIterable, Awaitable, Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, contextmanager, nullcontext
from functools import partial
from typing import TypeVar

import trio

from aenv.config import GIB, MIB, Config
from aenv.errors import AenvError, InvalidRequest, TooLarge
from aenv.fair_queue import FairLimiter
from aenv.image_config import ImageConfig
from aenv.image_names import DIGEST, UPLOADED, Login, Name
from aenv.retry import retry
from aenv.sandbox.block_server import Blocks
from aenv.sandbox.snapshot import Snapshot
from aenv.storage.blocks.client import StackFile
from aenv.storage.pins import Pins
from aenv.storage.records import GuestSettings, StackRecord
from aenv.storage.stores.base import Store
from aenv.tasks import KeyedLock
from aenv.teams import DEFAULT_TEAM, TeamScoped
from aenv.template.guest_commands import Log
from aenv.template.images.formats import Descriptor, Image, Layer, digest_of
from aenv.template.images.registry import RegistryImage, RegistryUnavailable, open_registry_image
from aenv.template.images.resolved import ResolvedImages
from aenv.template.images.settings import with_image_config
from aenv.template.images.unpacker.request import Interrupted
from aenv.template.images.unpacker.runner import OnProgress, Unpacker
from aenv.template.images.uploads import Blobs, UploadedImage, store_blob
from aenv.template.snapshot_cache import SnapshotCache
from aenv.vm.isolation.child_processes import Launcher

DEFAULT_DISK_SIZE = 10 * GIB
DEFAULT_FREE_SPACE = 4 * GIB
MAX_CONCURRENT_PULLS = 64
MAX_CONCURRENT_UPLOADS = 8
# A pull gives up once it has had both, since one try of a large layer may take minutes.
MIN_PULL_TRIES, RETRY_TIMEOUT = 5, 20.0
# The key of the empty file system. Change it when a layer would convert differently.
EMPTY_CHAIN = "image layers 1"

Source = RegistryImage | UploadedImage
Connect = Callable[[], AbstractAsyncContextManager[Source]]
MakeDisk = Callable[[Pins], Awaitable[StackFile]]
T = TypeVar("T")
# Without a source it may give None, which says that it needs one.
UseImage = Callable[[Image, Source | None], Awaitable[T | None]]


def _no_log(line: str) -> None:
    pass


class ImageConverter(TeamScoped):
    """Teams share no layer: whoever named its digest in an image of their own would get it."""

    def __init__(
        self,
        config: Config,
        launcher: Launcher,
        blocks: Blocks,
        store: Store,
        cache: SnapshotCache,
    ) -> None:
        self._config = config
        self._launcher = launcher
        self._blocks = blocks
        self._blobs = Blobs(store)
        self._cache = cache
        self._guest = GuestSettings(cpus=config.base_cpus, memory=config.base_memory, user="root")
        self._unpacker = Unpacker(launcher, config)
        self._resolved = ResolvedImages(store, config.image_tag_ttl)
        self._names = KeyedLock[tuple[str, Name]]()
        self._pulls = FairLimiter(MAX_CONCURRENT_PULLS)
        self._uploads = FairLimiter(MAX_CONCURRENT_UPLOADS)

    async def open(
        self,
        reference: str,
        pins: Pins,
        *,
        login: Login | None = None,
        refresh: bool = False,
        disk_size: int | None = None,
        free_space: int | None = None,
        log: Log = _no_log,
    ) -> Snapshot:
        """Return a committed snapshot without memory, the same for the same image and sizes.

        With `refresh`, the registry says what a tag means now. With a login it is always asked.
        """
        self._check_sizes(disk_size, free_space)
        with _prefix_errors(f"image {reference.strip()}"), Pins() as temporary:
            convert = partial(self._convert, log=log, pins=temporary)
            image, chain = await self._resolve(reference, login, refresh, convert, log)
            return await self._grow(image.layers, image.config, chain, disk_size, free_space, pins)

    async def open_files(self, reference: str, pins: Pins) -> Snapshot:
        """Return only an image's files, on the smallest disk that holds them."""
        with _prefix_errors(f"image {reference.strip()}"), Pins() as temporary:
            convert = partial(self._convert, log=_no_log, pins=temporary)
            _, chain = await self._resolve(reference, None, False, convert, _no_log)
            return pins.add(chain)

    async def open_empty(self, disk_size: int | None, pins: Pins) -> Snapshot:
        """Return an empty file system, which is what Docker calls `scratch`."""
        self._check_sizes(disk_size, None)
        with Pins() as temporary:
            chain = await self._get_or_make(EMPTY_CHAIN, self._guest, self._make_empty, temporary)
            return await self._grow((), ImageConfig(), chain, disk_size, None, pins)

    async def describe(self, reference: str, login: Login | None, *, refresh: bool) -> Image:
        """Read an image's manifest and configuration, and none of its layers."""

        async def keep(image: Image, source: Source | None) -> Image:
            return image

        with _prefix_errors(f"image {reference.strip()}"):
            return (await self._resolve(reference, login, refresh, keep, _no_log))[0]

    async def count_converted(self, diff_ids: Sequence[str]) -> int:
        """Count the layers, from the lowest up, that are converted and so need not be uploaded."""
        with Pins() as pins:
            count, _ = await self._find_converted(_chain_keys(diff_ids), pins)
        return count

    async def upload(self, blob: Descriptor, chunks: AsyncIterable[bytes]) -> None:
        async with self._uploads.hold(self.team):
            await store_blob(self._blobs, self._config, blob, chunks)

    def _check_sizes(self, disk_size: int | None, free_space: int | None) -> None:
        if max(disk_size or 0, free_space or 0) > (limit := self._config.max_image_size):
            raise TooLarge(f"a disk can have at most {limit // MIB} MiB (see max_image_size)")

    async def _resolve(
        self, reference: str, login: Login | None, refresh: bool, use: UseImage[T], log: Log
    ) -> tuple[Image, T]:
        """Find an image and use it, with no registry if the store knows enough."""
        if uploaded := re.fullmatch(f"{UPLOADED}({DIGEST})", reference):
            source = UploadedImage(self._blobs, uploaded[1])
            return await self._pull(lambda: nullcontext(source), use, log)
        name = Name.parse(reference)
        connect = partial(
            open_registry_image,
            self._launcher,
            self._config,
            name,
            login,
            use_node_logins=self.team == DEFAULT_TEAM,
        )
        if login:  # The registry decides who may have it, so the name is not remembered.
            return await self._pull(connect, use, log)
        async with self._names.hold((self.team, name)):  # A burst of creates asks once.
            known = None if refresh and not name.has_digest else await self._resolved.get(name)
            if known and (result := await use(known, None)):
                return known, result
            image, result = await self._pull(connect, use, log)
            await self._resolved.put(name, image)
        return image, result

    async def _pull(self, connect: Connect, use: UseImage[T], log: Log) -> tuple[Image, T]:
        """Describe an image and use it, with retries. A retry repeats only the current layer."""
        tries, deadline = 0, trio.current_time() + RETRY_TIMEOUT

        async def attempt() -> tuple[Image, T]:
            nonlocal tries
            tries += 1
            try:
                async with self._pulls.hold(self.team), connect() as source:
                    image = await source.describe()
                    result = await use(image, source)
                    assert result is not None
                    return image, result
            except Interrupted as error:
                if tries >= MIN_PULL_TRIES and trio.current_time() >= deadline:
                    raise RegistryUnavailable(f"{error}, in {tries} tries") from None
                log(f"trying again: {error}")
                raise

        return await retry(attempt, math.inf, lambda error: isinstance(error, Interrupted))

    async def _convert(
        self, image: Image, source: Source | None, log: Log, pins: Pins
    ) -> Snapshot | None:
        layers = image.layers
        keys = _chain_keys([layer.diff_id for layer in layers])
        converted, chain = await self._find_converted(keys, pins)
        if source is None:
            return chain if converted == len(layers) else None
        chain = chain or await self._get_or_make(EMPTY_CHAIN, self._guest, self._make_empty, pins)
        for number, layer in enumerate(layers, start=1):
            title = f"layer {number}/{len(layers)}"
            if number <= converted:
                log(f"{title}: already converted")
                continue
            with _prefix_errors(f"{title} ({layer.blob.digest[:19]})"):
                progress = _progress_logger(title, layer.blob.size, log)
                make = partial(self._apply, source, layer, chain.disk, progress)
                chain = await self._get_or_make(keys[number], self._guest, make, pins)
            log(f"{title}: converted")
        return chain

    async def _find_converted(self, keys: Sequence[str], pins: Pins) -> tuple[int, Snapshot | None]:
        for count in reversed(range(len(keys))):
            if chain := await self._cache.get(keys[count], pins):
                return count, chain
        return 0, None

    async def _make_empty(self, pins: Pins) -> StackFile:
        empty = await (await self._blocks.client()).load(StackRecord(size=0, layers=()), pins)
        return await self._unpacker.run(empty, pins)

    async def _apply(
        self, source: Source, layer: Layer, base: StackFile, progress: OnProgress, pins: Pins
    ) -> StackFile:
        progress(0)
        async with source.stream(layer.blob) as pipe:
            return await self._unpacker.run(
                base, pins, pipe=pipe, on_progress=progress, diff_id=layer.diff_id
            )

    async def _grow(
        self,
        layers: Sequence[Layer],
        config: ImageConfig,
        chain: Snapshot,
        size: int | None,
        free: int | None,
        pins: Pins,
    ) -> Snapshot:
        """Grow the disk for one use. Shared layers stay on the smallest disk that holds them."""
        disk = chain.disk
        if size is None:
            limit = self._config.max_image_size
            size = min(DEFAULT_DISK_SIZE, limit // MIB * MIB)
            free = free or min(DEFAULT_FREE_SPACE, (limit - disk.size) // 2)
        elif size < disk.size:
            raise InvalidRequest(f"it needs a disk of at least {disk.size // MIB} MiB")
        guest = with_image_config(self._guest, config)
        grow = partial(
            self._unpacker.run, disk, min_size=size, min_free=free or 0, workdir=guest.workdir
        )
        top = _chain_keys([layer.diff_id for layer in layers])[-1]
        key = f"image {top} {size} {free} {guest!r}{guest.image_config.strip('{}')}"
        return await self._get_or_make(key, guest, grow, pins)

    async def _get_or_make(
        self, key: str, guest: GuestSettings, make: MakeDisk, pins: Pins
    ) -> Snapshot:
        with Pins() as temporary:

            async def create() -> Snapshot:
                async with self._unpacker.slots.hold(self.team):
                    return Snapshot(guest=guest, disk=await make(temporary), memory=None)

            return await self._cache.get_or_create(key, create, pins)


def _progress_logger(title: str, total: int, log: Log) -> OnProgress:
    """Log a line for each twentieth of a download. `aenv pull` draws its bars from them."""
    logged = -1

    def report(read: int) -> None:
        nonlocal logged
        if (step := min(20, 20 * read // max(total, 1))) > logged:
            logged = step
            log(f"{title}: {read / MIB:.1f} of {total / MIB:.1f} MiB")

    return report


def _chain_keys(diff_ids: Sequence[str]) -> list[str]:
    """Make cache keys. Item n names the result of the first n layers, however compressed."""
    keys = [EMPTY_CHAIN]
    for diff_id in diff_ids:
        keys.append(digest_of(f"{keys[-1]} {diff_id}".encode()))
    return keys


@contextmanager
def _prefix_errors(subject: str) -> Iterator[None]:
    try:
        yield
    except AenvError as error:
        error.args = (f"{subject}: {error}",)
        raise
