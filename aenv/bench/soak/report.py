"""The outcome of a soak."""

import logging
from collections import Counter
from dataclasses import dataclass, field

MAX_LOSSES = 100  # The soak stops there.

log = logging.getLogger(__name__)


@dataclass
class SoakReport:
    minutes: float
    seed: int
    vmm: str = ""
    hardware: str = ""
    acknowledged: Counter[str] = field(default_factory=Counter)  # Operations, by kind.
    cut_off: Counter[str] = field(default_factory=Counter)  # Those that failed around a kill.
    faults: Counter[str] = field(default_factory=Counter)
    comparisons: int = 0  # Of a guest's memory and disk with the model.
    ended_with_node: int = 0
    last_snapshots_restored: int = 0  # Of those. The others had none that was acknowledged.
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
        counts = [(kind, self.acknowledged[kind], self.cut_off[kind]) for kind in kinds]
        counts.append(("all", self.acknowledged.total(), self.cut_off.total()))
        faults = ", ".join(f"{count} {kind}" for kind, count in sorted(self.faults.items()))
        return "\n".join(
            [
                f"{self.minutes:g} minutes with seed {self.seed}: {self.vmm} on {self.hardware}",
                "",
                "| Operation | Acknowledged | Cut off |",
                "|---|---|---|",
                *(f"| {kind} | {done} | {failed} |" for kind, done, failed in counts),
                "",
                f"Faults: {faults or 'none'}",
                f"Comparisons of memory and disk with the model: {self.comparisons}",
                f"Sandboxes that ended with a killed node: {self.ended_with_node}",
                f"  whose last snapshot restored: {self.last_snapshots_restored}",
                f"  that had no acknowledged snapshot left: "
                f"{self.ended_with_node - self.last_snapshots_restored}",
                f"LOSSES: {len(self.losses)}",
                *(f"  {loss}" for loss in self.losses),
            ]
        )
