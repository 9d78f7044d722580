"""The block server's connections: one from each process of its node.

A file lasts for as long as any of them holds it or a stack that is laid out in it, and
equal stacks are one file for all.
"""

import logging
from collections import Counter
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, Any

import trio

from aenv.errors import AenvError, Unavailable
from aenv.storage.blocks import CALLS_THAT_GIVE_A_FILE
from aenv.storage.blocks.channel import Channel
from aenv.storage.blocks.files import Files
from aenv.storage.layers.layout import Layout

if TYPE_CHECKING:
    from aenv.storage.blocks.server import Calls

_Record = tuple[int, tuple[str, ...]]  # A committed stack's size and layers.

log = logging.getLogger(__name__)


class Sessions:
    def __init__(self, calls: "Calls", files: Files) -> None:
        self._calls = calls
        self._files = files
        self._holders = Counter[str]()
        self._by_record: dict[_Record, str] = {}
        self._records: dict[str, _Record] = {}

    async def serve(self, channel: Channel, messages: AsyncIterator[list[Any]]) -> None:
        """Answer one process's calls. Once it has ended, release what it held."""
        held = Counter[str]()
        async with trio.open_nursery() as nursery:
            async for number, method, arguments in messages:
                nursery.start_soon(self._answer, channel, held, number, method, arguments)
            nursery.cancel_scope.cancel()
        for name in list(held.elements()):
            await self._release(held, name)

    async def serve_worker(self, stream: trio.SocketStream) -> None:
        channel = Channel(stream)
        await channel.send()  # A greeting, since the connection may have waited for this process.
        await self.serve(channel, channel.messages())

    async def _answer(
        self, channel: Channel, held: Counter[str], number: int, method: str, arguments: list[Any]
    ) -> None:
        try:
            try:
                result = await self._call(held, method, arguments)
            except AenvError:
                raise
            except Exception as error:  # Every running sandbox would end with this process.
                if not isinstance(error, OSError):
                    log.exception("the call %s failed", method)
                raise Unavailable(f"the block server failed: {error}") from error
        except AenvError as error:
            await channel.send(number, type(error).__name__, str(error))
        else:
            await channel.send(number, None, result)

    async def _call(self, held: Counter[str], method: str, arguments: list[Any]) -> Any:
        match method:
            case "release":
                return await self._release(held, *arguments)
            case "load":
                return await self._load(held, *arguments)
            case "commit":
                return await self._commit(*arguments)
            case "layout":
                return await self._lay_out(*arguments)
            case "own_layers":
                return self._own_layers(*arguments)
        result = await getattr(self._calls, method)(*arguments)
        return self._hold(held, result) if method in CALLS_THAT_GIVE_A_FILE else result

    async def _load(
        self, held: Counter[str], size: int, layer_ids: list[str], indexes: dict[str, bytes]
    ) -> str:
        record = size, tuple(layer_ids)
        if name := self._by_record.get(record):
            return self._hold(held, name)
        loaded = self._hold(held, await self._calls.load(size, layer_ids, indexes))
        if (name := self._share(loaded, record)) != loaded:  # Another process was first.
            self._hold(held, name)
            await self._release(held, loaded)
        return name

    async def _commit(self, name: str, size: int) -> list[str]:
        layer_ids = await self._calls.commit(name)
        if name in self._holders and name not in self._records:
            self._share(name, (size, tuple(layer_ids)))
        return layer_ids

    async def _lay_out(self, name: str) -> Layout:
        layout, file = await self._calls.layout(name), self._files.find(name)
        if file.layout is None:
            file.layout = layout
            self._holders.update(layout.files[1:])
        return layout

    def _own_layers(self, name: str) -> list[str]:
        layers = self._files.with_layers(name)[2:]  # The lowest is a template's.
        return [x.name for x in layers if self._holders[x.name] == self._holders[name] == 1]

    def _share(self, name: str, record: _Record) -> str:
        if record not in self._by_record:
            self._by_record[record], self._records[name] = name, record
        return self._by_record[record]

    def _hold(self, held: Counter[str], name: str) -> str:
        held[name] += 1
        self._holders[name] += 1
        return name

    async def _release(self, held: Counter[str], name: str) -> None:
        if name not in held:
            raise Unavailable("the file was released")
        _count_down(held, name)
        unused = []
        if _count_down(self._holders, name):
            layers = self._files.with_layers(name)[1:]
            unused = [name, *(x.name for x in layers if _count_down(self._holders, x.name))]
        for each in unused:  # All at once, or a load might find one.
            if record := self._records.pop(each, None):
                del self._by_record[record]
            self._files.remove(each)
        for each in unused:
            await self._calls.invalidate(each)


def _count_down(counts: Counter[str], name: str) -> bool:
    """Return whether that was the last."""
    counts[name] -= 1
    if not counts[name]:
        del counts[name]
    return name not in counts
