"""The outcome of a soak."""

import logging
from collections import Counter
from dataclasses import dataclass, field

from aenv.config import MIB

MAX_LOSSES = 100  # The soak stops there.

log = logging.getLogger(__name__)


@dataclass
class SoakReport:
    minutes: float
    seed: int
    vmm: str = ""
    hardware: str = ""
    workers: int = 1  # Of each node.
    acknowledged: Counter[str] = field(default_factory=Counter)  # Operations, by kind.
    cut_off: Counter[str] = field(default_factory=Counter)  # Those that failed around a fault.
    by_team: Counter[str] = field(default_factory=Counter)  # What its users had acknowledged.
    injected: Counter[str] = field(default_factory=Counter)  # Faults, by kind.
    faults: Counter[str] = field(default_factory=Counter)  # Those that took effect.
    survivors: Counter[str] = field(default_factory=Counter)  # Sandboxes found right after them.
    not_run: list[str] = field(default_factory=list)  # Faults that this host cannot inject.
    store_requests_throttled: int = 0
    store_requests_dropped: int = 0
    comparisons: int = 0  # Of a guest's memory and disk with the model.
    by_worker: Counter[str] = field(default_factory=Counter)  # Those of the model's sandboxes.
    volume_comparisons: int = 0  # Through a guest or content calls.
    disk_bytes_checked: int = 0
    memory_bytes_checked: int = 0
    on_sleeping: Counter[str] = field(default_factory=Counter)  # Operations that found it asleep.
    ended_with_node: int = 0
    last_snapshots_restored: int = 0  # Of those. The others had none that was acknowledged.
    writers_ended_with_node: int = 0
    granted_by_quota: int = 0  # Starts of the team that asks for too many.
    refused_by_quota: int = 0
    losses: list[str] = field(default_factory=list)

    @property
    def is_full(self) -> bool:
        return len(self.losses) >= MAX_LOSSES

    def record_loss(self, what: object) -> None:
        log.error("LOSS: %s", what)
        if not self.is_full:
            self.losses.append(str(what))

    def as_json(self) -> dict[str, object]:
        return dict(vars(self))

    def as_text(self) -> str:
        kinds = sorted(self.acknowledged | self.cut_off)
        counts = [
            (kind, self.acknowledged[kind], self.cut_off[kind], self.on_sleeping[kind])
            for kind in kinds
        ]
        counts.append(
            ("all", self.acknowledged.total(), self.cut_off.total(), self.on_sleeping.total())
        )
        faults = [
            (kind, self.injected.get(kind, ""), self.faults[kind], self.survivors.get(kind, ""))
            for kind in {**self.injected, **self.faults}
        ]
        return "\n".join(
            [
                f"{self.minutes:g} minutes with seed {self.seed}: {self.vmm} on {self.hardware}",
                "",
                "| Operation | Acknowledged | Cut off | Began on a sleeping guest |",
                "|---|---|---|---|",
                *("| {} | {} | {} | {} |".format(*row) for row in counts),
                "",
                "| Fault | Injected | Fired | Sandboxes found right afterwards |",
                "|---|---|---|---|",
                *("| {} | {} | {} | {} |".format(*row) for row in faults),
                "",
                *(f"NOT RUN, since it needs `minio`: {name}" for name in self.not_run),
                f"Requests to the store that got 503 SlowDown: {self.store_requests_throttled}",
                f"  and that were dropped: {self.store_requests_dropped}",
                f"Comparisons of memory and disk with the model: {self.comparisons}",
                f"  of disks: {self.disk_bytes_checked / MIB:,.1f} MiB",
                f"  of memory: {self.memory_bytes_checked / MIB:,.1f} MiB",
                f"  on each node's {self.workers} workers: {_listed(self.by_worker)}",
                f"Comparisons of volumes with the model: {self.volume_comparisons}",
                f"Operations of each team's users: {_listed(self.by_team)}",
                f"Starts that raced for the last places of a quota: {self.granted_by_quota} "
                f"granted, {self.refused_by_quota} refused",
                f"Sandboxes that ended with their node or worker: {self.ended_with_node}",
                f"  whose last snapshot restored: {self.last_snapshots_restored}",
                f"  that had no acknowledged snapshot left: "
                f"{self.ended_with_node - self.last_snapshots_restored}",
                f"  that were writers of a volume: {self.writers_ended_with_node}",
                f"LOSSES: {len(self.losses)}",
                *(f"  {loss}" for loss in self.losses),
            ]
        )


def _listed(counts: Counter[str]) -> str:
    return ", ".join(f"{name} {count}" for name, count in sorted(counts.items())) or "none"
