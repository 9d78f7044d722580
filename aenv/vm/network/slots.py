"""A pool of slots. A slot is the network namespace and the user id of one sandbox."""

import logging
import math
import os
import random
import socket
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

import trio

from aenv.errors import HostError
from aenv.tasks import in_thread
from aenv.vm import linux
from aenv.vm.network.hub import Hub
from aenv.vm.network.links import SlotLinks
from aenv.vm.network.nics import LINKS
from aenv.vm.network.rules import SLOT_LINKS, Egress

# Far above accounts, subordinate ids and systemd's ranges. Each node of a host has its own.
FIRST_UID = 1_900_000_000
MAX_SLOTS = SLOT_LINKS.num_addresses // 2
# Making a slot competes for the interpreter, so let the start that took one finish first.
REFILL_DELAY = 0.5
# Slots beyond the pool's size are kept this long, for the next burst.
SURPLUS_KEPT_FOR = 60.0
MAX_THREADS = 8  # They mostly wait for the kernel.

log = logging.getLogger(__name__)


class Slot:
    """One guest's use of a namespace. The next guest gets another `Slot`, and another user id."""

    def __init__(self, links: SlotLinks, uid: int, egress: Egress) -> None:
        self.namespace = links.namespace
        self.uid = uid
        # False once something that a wipe cannot find may remain, such as a hook's rules.
        self.is_reusable = True
        self.has_sent = False  # By a gateway, whose packets a wipe cannot tell from the agent's.
        self._links = links
        self._egress = egress
        self._taps: list[int] = []

    def new_socket(self, kind: socket.SocketKind = socket.SOCK_STREAM) -> trio.socket.SocketType:
        with linux.inside("net", self.namespace):
            return trio.socket.socket(type=kind)

    def open_taps(self) -> list[int]:
        """Return the taps, for a VMM that takes descriptors. They stay open across VMMs."""
        if not self._taps:
            with linux.inside("net", self.namespace):
                for link in LINKS:
                    self._taps.append(linux.open_tap(link.tap))
        return self._taps

    async def set_egress(self, egress: Egress) -> None:
        """Call this before the guest runs: until then, the rules are those of the last one."""
        if egress != self._egress:
            await in_thread(self._links.load_rules, egress)
            self._egress = egress

    def _wipe(self, number: int, uid: int) -> "Slot | None":
        """End this use, and return the next. Without one, the namespace is closed. Blocks."""
        self.namespace = -1
        while self._taps:  # Their queues go with them.
            os.close(self._taps.pop())
        try:
            if self.is_reusable and self._links.wipe(number, uid, self._egress, self.has_sent):
                return Slot(self._links, uid, self._egress)
        except (OSError, HostError) as error:
            log.warning("cannot wipe a network slot, so it is not used again: %s", error)
        os.close(self._links.namespace)
        return None


class SlotPool:
    def __init__(
        self, hub: Hub, size: int, rate: int | None, numbers: range = range(MAX_SLOTS)
    ) -> None:
        """`numbers` stand for addresses and user ids. Pools that share a hub share none."""
        self._rate = rate
        self._size = size
        self._hub = hub
        self._ready: deque[tuple[Slot, float]] = deque()  # With when each came, oldest first.
        self._changed = trio.Event()
        # Each comes back as late as possible. A former pool's last links may linger for a moment.
        start = random.randrange(len(numbers))
        self._numbers = deque([*numbers[start:], *numbers[:start]])
        self._uids = deque(FIRST_UID + hub.number * MAX_SLOTS + each for each in self._numbers)
        self._limiter = trio.CapacityLimiter(MAX_THREADS)
        self._nursery: trio.Nursery | None = None

    @asynccontextmanager
    async def take(self) -> AsyncIterator[Slot]:
        """Provide a slot with nothing of another guest in it. Reap its VMM before leaving."""
        slot = self._ready.pop()[0] if self._ready else await self._make()
        if len(self._ready) < self._size:
            self._changed.set()
        try:
            yield slot
        finally:
            if self._nursery and self._size and slot.is_reusable:
                self._nursery.start_soon(self._recycle, slot)
            else:
                slot.is_reusable = False
                await self._recycle(slot)

    async def refill_forever(
        self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED
    ) -> None:
        try:
            self._add(await self._make())  # Fail now on a host where none can be made.
            async with trio.open_nursery() as self._nursery:
                task_status.started()
                try:
                    while True:
                        await self._refill()
                finally:
                    self._nursery = None  # It closes with its last task, before this one wakes.
        finally:
            while self._ready:
                os.close(self._ready.pop()[0].namespace)

    async def _refill(self) -> None:
        self._changed = trio.Event()
        try:
            while len(self._ready) < self._size:
                self._add(await self._make())
        except HostError as error:
            log.warning("%s", error)
        await self._close_surplus()
        with trio.move_on_after(SURPLUS_KEPT_FOR / 4):
            await self._changed.wait()
        await trio.sleep(REFILL_DELAY)

    def _add(self, slot: Slot) -> None:
        self._ready.append((slot, trio.current_time()))

    async def _make(self) -> Slot:
        if not self._numbers:
            raise HostError("the node has no address left for another network slot")
        number, uid = self._numbers.popleft(), self._uids.popleft()
        try:
            make = partial(SlotLinks, self._hub.namespace, number, uid, self._rate)
            return Slot(await trio.to_thread.run_sync(make, limiter=self._limiter), uid, Egress())
        except BaseException as error:
            self._give_back(number, uid)
            if isinstance(error, OSError | RuntimeError):  # The second if no thread may start.
                raise HostError(f"cannot make a network namespace: {error}") from error
            raise

    async def _recycle(self, slot: Slot) -> None:
        former = slot._links.number
        if not self._numbers:
            slot.is_reusable = False
        number, uid = (self._numbers.popleft(), self._uids.popleft()) if self._numbers else (-1, -1)
        with trio.CancelScope(shield=True):
            wiped = await in_thread(slot._wipe, number, uid, limiter=self._limiter)
        if wiped:
            self._give_back(former if wiped._links.number == number else number, slot.uid)
            self._add(wiped)
        else:
            self._give_back(former, slot.uid)
            if number >= 0:
                self._give_back(number, uid)

    async def _close_surplus(self) -> None:
        oldest = trio.current_time() - SURPLUS_KEPT_FOR if self._size else math.inf
        while len(self._ready) > self._size and self._ready[0][1] < oldest:
            slot, _ = self._ready.popleft()
            self._give_back(slot._links.number, slot.uid)
            os.close(slot.namespace)
            await trio.lowlevel.checkpoint()

    def _give_back(self, number: int, uid: int) -> None:
        self._numbers.append(number)
        self._uids.append(uid)
