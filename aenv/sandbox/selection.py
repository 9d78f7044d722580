"""Which sandboxes a list or a bulk kill is about, and in what order."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from aenv.storage.records import SandboxRecord, SandboxSettings
from aenv.teams import DEFAULT_TEAM

Position = tuple[float, str]  # A place in a list: a time, and an id.


class Traits(NamedTuple):
    """Of a sandbox's settings, those that a filter looks at."""

    team: str
    template_id: str
    alias: str | None
    metadata: dict[str, str]


def position_of(record: SandboxRecord) -> Position:
    return record.started_at, record.id


@dataclass(frozen=True)
class Selection:
    team: str = DEFAULT_TEAM
    states: Collection[str] = ("running", "paused")
    earliest: float = 0  # Of their starts.
    template: str | None = None  # An id or a name.
    metadata: frozenset[tuple[str, str]] = frozenset()
    newest_first: bool = True
    after: Position | None = None

    def matches(self, record: SandboxRecord) -> bool:
        is_in_state = record.visible_state in self.states
        return is_in_state and self.matches_start(record.started_at, record.settings)

    def matches_start(self, started_at: float, settings: SandboxSettings | Traits) -> bool:
        return (
            settings.team == self.team
            and started_at >= self.earliest
            and (self.template is None or self.template in (settings.template_id, settings.alias))
            and self.metadata <= settings.metadata.items()
        )

    def first(self, positions: Iterable[Position], most: int | None) -> list[Position]:
        """Sort positions, and keep those of the page."""
        if after := self.after:
            positions = (x for x in positions if (x < after if self.newest_first else x > after))
        return sorted(positions, reverse=self.newest_first)[:most]
