"""The CPUs and memory that a request asks for."""

from dataclasses import dataclass, replace

from aenv.sandbox.snapshot import Snapshot


@dataclass(frozen=True)
class Size:
    """None is whatever there is."""

    cpus: int | None = None
    memory: int | None = None

    def fits(self, cpus: int, memory: int) -> bool:
        return self.cpus in (None, cpus) and self.memory in (None, memory)

    def cold_boot(self, snapshot: Snapshot) -> Snapshot:
        cpus, memory = self.cpus or snapshot.guest.cpus, self.memory or snapshot.guest.memory
        guest = snapshot.guest.replace(cpus=cpus, memory=memory)
        return replace(snapshot, guest=guest, memory=None, original=snapshot)
