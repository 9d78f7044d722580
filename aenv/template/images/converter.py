"""From an image's name to a snapshot that can boot, converting only what the store lacks."""

import re
from collections.abc import AsyncIterable, Awaitable, Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, contextmanager, nullcontext
from functools import partial
from itertools import accumulate

import trio

from aenv.config import GIB, MIB, Config
from aenv.errors import AenvError, InvalidRequest, TooLarge, Unavailable
from aenv.sandbox.block_server import BlockServer
from aenv.sandbox.snapshot import Snapshot
from aenv.storage.blocks.client import StackFile
from aenv.storage.pins import Pins
from aenv.storage.records import GuestSettings, StackRecord
from aenv.storage.stores.base import Store
from aenv.tasks import KeyedLock
from aenv.template.images.formats import Descriptor, Image, Layer, digest_of
from aenv.template.images.references import DIGEST, UPLOADED, Login, Name
from aenv.template.images.registry import open_registry_image
from aenv.template.images.source import Source
from aenv.template.images.unpacker.request import Interrupted
from aenv.template.images.unpacker.runner import Unpacker
from aenv.template.images.uploads import UploadedImage, store_blob
from aenv.template.snapshot_cache import SnapshotCache
from aenv.vm.isolation.launcher import Launcher

DEFAULT_DISK_SIZE = 10 * GIB
DEFAULT_FREE_SPACE = 4 * GIB
MAX_OPEN = 64
MAX_UPLOADS = 8
RETRY_DELAYS = (0.5, 1, 4, 15)
# The key of the empty file system. Change it when a layer would convert differently.
EMPTY_CHAIN = "image layers 1"

Log = Callable[[str], None]


class ImageConverter:
    def __init__(
        self,
        config: Config,
        launcher: Launcher,
        blocks: BlockServer,
        store: Store,
        cache: SnapshotCache,
    ) -> None:
        self._config = config
        self._launcher = launcher
        self._blocks = blocks
        self._store = store
        self._cache = cache
        self._guest = GuestSettings(cpus=config.base_cpus, memory=config.base_memory, user="root")
        self._unpacker = Unpacker(launcher, config)
        self._open = trio.CapacityLimiter(MAX_OPEN)
        self._uploads = trio.CapacityLimiter(MAX_UPLOADS)
        self._making = KeyedLock[str]()

    async def open(
        self,
        reference: str,
        pins: Pins,
        *,
        login: Login | None = None,
        disk_size: int | None = None,
        free_space: int | None = None,
        log: Log = lambda line: None,
    ) -> Snapshot:
        """A committed snapshot without memory, the same for the same image and sizes.

        The registry is asked every time, so it decides what a tag means and who may have it.
        """
        if max(disk_size or 0, free_space or 0) > (limit := self._config.max_image_size):
            raise TooLarge(f"a disk can have at most {limit // MIB} MiB (see max_image_size)")
        connect = self._connector(reference, login)
        with _blaming(f"image {reference.strip()}"), Pins() as briefly:
            image, layers = await self._pull(connect, log, briefly)
            return await self._finish(image, layers.disk, disk_size, free_space, pins)

    async def count_converted(self, diff_ids: Sequence[str]) -> int:
        """How many of these layers, from the lowest up, need not be sent."""
        with Pins() as pins:
            count, _ = await self._find_converted(_chain_keys(diff_ids), pins)
        return count

    async def upload(self, blob: Descriptor, chunks: AsyncIterable[bytes]) -> None:
        async with self._uploads:
            await store_blob(self._store, self._config, blob, chunks)

    def _connector(
        self, reference: str, login: Login | None
    ) -> Callable[[], AbstractAsyncContextManager[Source]]:
        if uploaded := re.fullmatch(f"{UPLOADED}({DIGEST})", reference):
            return lambda: nullcontext(UploadedImage(self._store, uploaded[1]))
        name = Name.parse(reference)
        return partial(open_registry_image, self._launcher, self._config, name, login)

    async def _pull(
        self, connect: Callable[[], AbstractAsyncContextManager[Source]], log: Log, pins: Pins
    ) -> tuple[Image, Snapshot]:
        """Another try loses only the layer that was under way."""
        delays = iter(RETRY_DELAYS)
        while True:
            try:
                async with self._open, connect() as source:
                    image = await source.describe()
                    return image, await self._convert(source, image.layers, log, pins)
            except Interrupted as error:
                if (delay := next(delays, None)) is None:
                    raise Unavailable(f"{error}, in {len(RETRY_DELAYS) + 1} tries") from None
                log(f"trying again in {delay} s: {error}")
            await trio.sleep(delay)

    async def _convert(
        self, source: Source, layers: Sequence[Layer], log: Log, pins: Pins
    ) -> Snapshot:
        keys = _chain_keys([layer.diff_id for layer in layers])
        converted, chain = await self._find_converted(keys, pins)
        chain = chain or await self._once(EMPTY_CHAIN, self._guest, self._make_empty, pins)
        for number, layer in enumerate(layers, start=1):
            title = f"layer {number}/{len(layers)}"
            if number <= converted:
                log(f"{title}: already converted")
                continue
            with _blaming(f"{title} ({layer.blob.digest[:19]})"):
                progress = _Progress(title, layer.blob.size, log)
                make = partial(self._apply, source, layer, chain.disk, progress)
                chain = await self._once(keys[number], self._guest, make, pins)
            log(f"{title}: converted")
        return chain

    async def _find_converted(self, keys: Sequence[str], pins: Pins) -> tuple[int, Snapshot | None]:
        for count in reversed(range(len(keys))):
            if chain := await self._cache.get(keys[count], pins):
                return count, chain
        return 0, None

    async def _make_empty(self, pins: Pins) -> StackFile:
        nothing = await (await self._blocks.client()).load(StackRecord(size=0, layers=()), pins)
        return await self._unpacker.run(nothing, pins)

    async def _apply(
        self,
        source: Source,
        layer: Layer,
        base: StackFile,
        progress: Callable[[int], None],
        pins: Pins,
    ) -> StackFile:
        progress(0)
        async with source.stream(layer.blob) as pipe:
            return await self._unpacker.run(
                base, pins, pipe=pipe, on_progress=progress, diff_id=layer.diff_id
            )

    async def _finish(
        self, image: Image, disk: StackFile, size: int | None, free: int | None, pins: Pins
    ) -> Snapshot:
        """Layers are shared on the smallest disk that holds them. Each use grows its own."""
        if size is None:
            limit = self._config.max_image_size
            size = min(DEFAULT_DISK_SIZE, limit // MIB * MIB)
            free = free or min(DEFAULT_FREE_SPACE, (limit - disk.size) // 2)
        elif size < disk.size:
            raise InvalidRequest(f"it needs a disk of at least {disk.size // MIB} MiB")
        guest = self._guest.replace(env=image.env, user=image.user, workdir=image.workdir)
        grow = partial(
            self._unpacker.run, disk, min_size=size, min_free=free or 0, workdir=image.workdir
        )
        chain = _chain_keys([layer.diff_id for layer in image.layers])[-1]
        return await self._once(f"image {chain} {size} {free} {guest!r}", guest, grow, pins)

    async def _once(
        self,
        key: str,
        guest: GuestSettings,
        make: Callable[[Pins], Awaitable[StackFile]],
        pins: Pins,
    ) -> Snapshot:
        """Whoever wants the same waits, and takes over if the first is cancelled or fails."""
        async with self._making.hold(key):
            if known := await self._cache.get(key, pins):
                return known
            with Pins() as briefly:
                async with self._unpacker.turns:
                    snapshot = Snapshot(guest=guest, disk=await make(briefly), memory=None)
                return await self._cache.put(key, snapshot, pins)


class _Progress:
    """Logs a line for each twentieth of a download. `aenv pull` draws its bars from them."""

    def __init__(self, title: str, total: int, log: Log) -> None:
        self._title = title
        self._total = total
        self._log = log
        self._step = -1

    def __call__(self, read: int) -> None:
        if (step := min(20, 20 * read // max(self._total, 1))) > self._step:
            self._step = step
            self._log(f"{self._title}: {read / MIB:.1f} of {self._total / MIB:.1f} MiB")


def _chain_keys(diff_ids: Sequence[str]) -> list[str]:
    """Item n names the file system that the first n layers make, however they were compressed."""
    return list(
        accumulate(
            diff_ids, lambda below, top: digest_of(f"{below} {top}".encode()), initial=EMPTY_CHAIN
        )
    )


@contextmanager
def _blaming(subject: str) -> Iterator[None]:
    try:
        yield
    except AenvError as error:
        error.args = (f"{subject}: {error}",)
        raise
