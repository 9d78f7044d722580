"""What one process has and has done, in a form that adds up over a node's processes."""

from collections import Counter
from dataclasses import dataclass, field, fields

from prometheus_client import CollectorRegistry, Metric

from aenv.sandbox.usage import NOTHING, Usage


@dataclass(frozen=True)
class Totals:
    """Counters and histograms, for Prometheus."""

    families: tuple[Metric, ...] = ()

    @classmethod
    def of(cls, registry: CollectorRegistry) -> "Totals":
        return cls(tuple(registry.collect()))

    def __add__(self, other: "Totals") -> "Totals":
        sums: dict[str, tuple[Metric, Counter[tuple[str, tuple[tuple[str, str], ...]]]]] = {}
        for family in *self.families, *other.families:
            empty = Metric(family.name, family.documentation, family.type)
            _, values = sums.setdefault(family.name, (empty, Counter()))
            values.update({(x.name, tuple(x.labels.items())): x.value for x in family.samples})
        for family, values in sums.values():
            for (name, labels), value in values.items():
                family.add_sample(name, dict(labels), value)
        return Totals(tuple(family for family, _ in sums.values()))


@dataclass(frozen=True)
class UsageByTeam:
    by_team: dict[str, Usage] = field(default_factory=dict)

    def __add__(self, other: "UsageByTeam") -> "UsageByTeam":
        sums = {team: x.plus(self.by_team.get(team, NOTHING)) for team, x in other.by_team.items()}
        return UsageByTeam(self.by_team | sums)


@dataclass
class Statistics:
    starting: int
    running: int
    paused: int
    queued: int
    spare_vmms: int
    stopped_vmms: int
    commits_behind: int
    promised_cpus: int
    promised_memory: int
    private_memory: int
    returned_memory: int  # The part of that which is in the page cache.
    asleep_memory: int
    sleep_file_bytes: int
    sleeping: int
    held: int
    usage: UsageByTeam = field(default_factory=UsageByTeam)
    totals: Totals = field(default_factory=Totals)

    def shared_memory(self, mapped: int) -> int:
        """Of all that the host's processes map from files, the part that is no single guest's."""
        return max(0, mapped - self.returned_memory)

    def __add__(self, other: "Statistics") -> "Statistics":
        return Statistics(*(getattr(self, x.name) + getattr(other, x.name) for x in fields(self)))
