"""How a node's components come to act for one team, and for no other."""

from copy import copy
from typing import Self

# The id and the name of the administrator's team, which owns all that names no team.
DEFAULT_TEAM = "default"


class TeamScoped:
    """A component that finds and stores only one team's things. As built, it is the default's.

    `of` gives another team's view of it: a shallow copy, with that team's view of each part that is
    scoped too. Views share all else, so change an attribute in place once the node serves.
    """

    team = DEFAULT_TEAM

    def of(self, team: str) -> Self:
        views: dict[str, Self] = vars(self).setdefault("_views", {self.team: self})
        if team not in views:
            view = views[team] = copy(self)
            parts = {
                name: x.of(team) for name, x in vars(self).items() if isinstance(x, TeamScoped)
            }
            vars(view).update(parts, team=team)
        return views[team]

    def own_name(self, name: str) -> str:
        """Turn a hash into this team's name for it in the store."""
        return name if self.team == DEFAULT_TEAM else f"{name}.{self.team}"
