"""A pool of slots. A slot is the network namespace and the user id of one sandbox."""

import itertools
import logging
import os
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

import trio

from aenv.errors import HostError
from aenv.vm import linux
from aenv.vm.network import links
from aenv.vm.network.nics import LINKS
from aenv.vm.network.rules import SLOT_LINKS, Egress, slot_rules

# Far above accounts, subordinate ids and systemd's ranges.
FIRST_UID = 1_900_000_000
# Making a slot competes for the interpreter, so let the start that took one finish first.
REFILL_DELAY = 0.5

log = logging.getLogger(__name__)


class Slot:
    def __init__(self, number: int, namespace: int) -> None:
        self.number = number
        self.namespace = namespace
        self.uid = FIRST_UID + number
        self._egress = Egress()
        self._taps: list[int] = []

    def new_socket(self) -> trio.socket.SocketType:
        with linux.inside("net", self.namespace):
            return trio.socket.socket()

    def open_taps(self) -> list[int]:
        """Return the taps, for a VMM that takes descriptors. They stay open across VMMs."""
        if not self._taps:
            with linux.inside("net", self.namespace):
                for link in LINKS:
                    self._taps.append(linux.open_tap(link.tap))
        return self._taps

    async def set_egress(self, egress: Egress) -> None:
        if egress != self._egress:
            await trio.to_thread.run_sync(links.load_rules, self.namespace, slot_rules(egress))
            self._egress = egress

    def close(self) -> None:
        for descriptor in (*self._taps, self.namespace):
            os.close(descriptor)


class SlotPool:
    def __init__(self, hub: int, size: int, rate: int | None) -> None:
        self._rate = rate
        self._size = size
        self._hub = hub
        self._ready: deque[Slot] = deque()
        self._taken = trio.Event()
        self._in_use: set[int] = set()
        # The kernel removes a closed slot's link a little later, so numbers are not reused soon.
        self._numbers = itertools.cycle(range(SLOT_LINKS.num_addresses // 2))
        self._limiter = trio.CapacityLimiter(2)

    @asynccontextmanager
    async def take(self) -> AsyncIterator[Slot]:
        """Provide a slot that no other guest has used, and destroy it afterwards."""
        slot = self._ready.popleft() if self._ready else await self._make()
        self._taken.set()
        try:
            yield slot
        finally:
            with trio.CancelScope(shield=True):
                await trio.to_thread.run_sync(slot.close)
            self._in_use.remove(slot.number)

    async def refill_forever(
        self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED
    ) -> None:
        try:
            self._ready.append(await self._make())  # Fail now on a host where none can be made.
            task_status.started()
            while True:
                self._taken = trio.Event()
                try:
                    while len(self._ready) < self._size:
                        self._ready.append(await self._make())
                except HostError as error:
                    log.warning("%s", error)
                await self._taken.wait()
                await trio.sleep(REFILL_DELAY)
        finally:
            for slot in self._ready:
                slot.close()

    async def _make(self) -> Slot:
        number = next(number for number in self._numbers if number not in self._in_use)
        try:
            make = partial(links.make_slot, self._hub, number, FIRST_UID + number, self._rate)
            namespace = await trio.to_thread.run_sync(make, limiter=self._limiter)
        except (OSError, RuntimeError) as error:  # The second if no more threads may start.
            raise HostError(f"cannot make a network namespace: {error}") from error
        self._in_use.add(number)
        return Slot(number, namespace)
