"""Which sandboxes a list or a bulk kill is about, and in what order."""

from collections.abc import Collection
from dataclasses import dataclass

from aenv.storage.records import SandboxRecord
from aenv.teams import DEFAULT_TEAM

Position = tuple[float, str]  # A place in a list: a time, and an id.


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
        settings = record.settings
        return (
            settings.team == self.team
            and record.visible_state in self.states
            and record.started_at >= self.earliest
            and (self.template is None or self.template in (settings.template_id, settings.alias))
            and self.metadata <= settings.metadata.items()
        )
