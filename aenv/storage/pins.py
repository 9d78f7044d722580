"""Explicit ownership of snapshots, stacks and layers, by reference counts.

A function that opens or makes one takes a `Pins` and adds its result there. The result is valid
until those pins are closed, so cancellation cannot leak it. To keep it longer, pin it again:

    with Pins() as pins:
        snapshot = await snapshots.load(snapshot_id, pins)
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Self, TypeVar


class Pinnable:
    """A resource that is released when its last pin is closed."""

    _pin_count = 0
    _exits: ExitStack

    def acquire(self, exits: ExitStack) -> None:
        """Take whatever this needs while pinned. `exits` is closed with the last pin."""

    def on_release(self, callback: Callable[[], object]) -> None:
        assert self._pin_count, f"{self!r} is not pinned"
        self._exits.callback(callback)


P = TypeVar("P", bound=Pinnable)


class Pins:
    """A handle that keeps resources open, and safe from garbage collection, until it is closed."""

    def __init__(self, *resources: Pinnable) -> None:
        self.is_closed = False
        self._resources: list[Pinnable] = []
        self.replace(*resources)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def add(self, resource: P) -> P:
        assert not self.is_closed, "these pins are closed"
        if not resource._pin_count:
            resource._exits = ExitStack()
            resource.acquire(resource._exits)
        resource._pin_count += 1
        self._resources.append(resource)
        return resource

    def replace(self, *resources: Pinnable) -> None:
        """Pin these, and only then unpin what was pinned before."""
        previous, self._resources = self._resources, []
        for resource in resources:
            self.add(resource)
        for resource in reversed(previous):
            resource._pin_count -= 1
            if not resource._pin_count:
                resource._exits.close()

    def close(self) -> None:
        self.is_closed = True
        self.replace()
