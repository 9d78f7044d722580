"""What each team has running in this process, as its quota counts it. No I/O."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import reduce
from operator import add, sub
from typing import NamedTuple


class Usage(NamedTuple):
    """Its fields are those of `Quota`."""

    sandboxes: int = 0
    cpus: int = 0
    memory: int = 0
    builds: int = 0

    @classmethod
    def of_sandbox(cls, cpus: int, memory: int) -> "Usage":
        return cls(1, cpus, memory)

    def plus(self, other: "Usage") -> "Usage":
        return Usage(*map(add, self, other))

    def minus(self, other: "Usage") -> "Usage":
        return Usage(*map(sub, self, other))

    def at_least(self, other: "Usage") -> "Usage":
        return Usage(*map(max, self, other))


NOTHING, ONE_BUILD = Usage(), Usage(builds=1)


def total(parts: Iterable[Usage]) -> Usage:
    return reduce(Usage.plus, parts, NOTHING)


class _Holder:
    def __init__(self, team: str) -> None:
        self.team = team
        self.running = self.counted = NOTHING
        self.claims: list[Usage] = []


class TeamUsage:
    """A sandbox counts once: as the larger of what it has, and what it has claimed for a start."""

    def __init__(self) -> None:
        self.totals: dict[str, Usage] = {}
        self._holders: dict[str, _Holder] = {}

    def of(self, name: str) -> Usage:
        return self._holders[name].counted if name in self._holders else NOTHING

    def set_running(self, name: str, team: str, usage: Usage) -> None:
        holder = self._holders.get(name) or _Holder(team)
        if holder.running != usage:
            holder.running = usage
            self._recount(name, holder)

    def stop(self, name: str) -> None:
        if holder := self._holders.get(name):
            self.set_running(name, holder.team, NOTHING)

    @contextmanager
    def claiming(self, name: str, team: str, usage: Usage) -> Iterator[None]:
        holder = self._holders.get(name) or _Holder(team)
        holder.claims.append(usage)
        self._recount(name, holder)
        try:
            yield
        finally:
            holder.claims.remove(usage)
            self._recount(name, holder)

    def _recount(self, name: str, holder: _Holder) -> None:
        others = self.totals.pop(holder.team, NOTHING).minus(holder.counted)
        holder.counted = reduce(Usage.at_least, holder.claims, holder.running)
        if (whole := others.plus(holder.counted)) != NOTHING:
            self.totals[holder.team] = whole
        if holder.counted == NOTHING:
            self._holders.pop(name, None)
        else:
            self._holders[name] = holder
