"""How a team's public templates look to the other teams.

The default team's go by their own names, since the SDKs ask for `base` and the like. Any other's
goes by `<team>/<name>`, so that no team can take a name that others rely on.
"""

from collections.abc import Callable, Mapping

from aenv.storage.records import Team, TemplateRecord
from aenv.storage.table import Table
from aenv.teams import DEFAULT_TEAM
from aenv.template.names import Reference

Teams = Callable[[], Mapping[str, Team]]  # By id.


class PublicTemplates:
    def __init__(self, templates: Table[TemplateRecord], teams: Teams) -> None:
        self._templates = templates
        self._teams = teams

    async def find(self, name: str, asker: str) -> TemplateRecord | None:
        """Find the public template that this name means to a team which has none of its own."""
        prefix, _, rest = name.partition("/")
        others = (x for x in self._teams().values() if x.id != DEFAULT_TEAM) if rest else ()
        named = [(team.id, rest) for team in others if team.name == prefix]
        for team, own_name in (DEFAULT_TEAM, name), *named:
            row = team != asker and await self._templates.get(Reference(own_name).id_in(team))
            if row and (found := self.view(row.record)):
                return found
        return None

    def view(self, record: TemplateRecord) -> TemplateRecord | None:
        """Return what other teams see of a template, which is nothing of where it came from."""
        name = record.name
        if record.team != DEFAULT_TEAM:
            if (team := self._teams().get(record.team)) is None:
                return None
            name = name and f"{team.name}/{name}"
        tags = {
            tag: x.replace(parent=None, sandbox_id=None, metadata={})
            for tag, x in record.public_tags.items()
        }
        return record.replace(name=name, tags=tags, public=True) if tags else None
