"""The files of one mounted volume. Paths start at its root, and no link leads out of it."""

from aenv.vm.guest.link import Link


class VolumeFiles:
    def __init__(self, link: Link, slot: int) -> None:
        self._link = link
        self._slot = slot
