"""Decides when a starting node replaces the template `base`, which voids the builds on it.

No two hosts have the same assets, and their settings may differ too. So a difference from `base`
is no reason to replace it. A change on this host since its node last started is.
"""

import json
import logging
from pathlib import Path
from typing import NamedTuple

from aenv.errors import HostError
from aenv.home import write_private
from aenv.ids import derived_id
from aenv.storage.records import Build

# Raise it in a release that changes the agent or the assets. It tells an upgrade from a new host.
GENERATION = 4
FILE = "base-recipe.json"

log = logging.getLogger(__name__)


class BaseRecipe(NamedTuple):
    """What this node would make `base` from."""

    revision: str
    made_at: float
    cpus: int
    memory: int

    @classmethod
    def load(cls, home: Path) -> "BaseRecipe | None":
        """Return the recipe of the node's last start, if it has had one."""
        try:
            return cls(**json.loads((home / FILE).read_bytes()))
        except (OSError, ValueError, TypeError):
            return None

    def save(self, home: Path) -> None:
        try:
            if self != self.load(home):
                write_private(home / FILE, json.dumps(self._asdict()).encode())
        except HostError as error:  # A full disk must not stop the start.
            log.warning("%s", error)

    @property
    def label(self) -> str:
        """What `Build.recipe` holds. Generation 1 wrote only a hash."""
        return f"{GENERATION}:{derived_id(self.revision)}"

    def has_size_of(self, other: "Build | BaseRecipe") -> bool:
        return (self.cpus, self.memory) == (other.cpus, other.memory)

    def reason_to_replace(
        self, build: Build, last: "BaseRecipe | None", *, is_clustered: bool
    ) -> str | None:
        if build.recipe is None:  # It is the user's own.
            return None
        last = last or self
        generation = build.recipe.rpartition(":")[0]
        if (int(generation) if generation.isdecimal() else 1) < GENERATION:
            return "an earlier release made it"
        if self.revision != last.revision and self.label != build.recipe:
            return "this node has another agent or other asset recipes now"
        if self.made_at != last.made_at and self.made_at > build.created_at:
            return "this node's assets were rebuilt"
        if not self.has_size_of(build) and not (is_clustered and self.has_size_of(last)):
            return "base_cpus or base_memory has changed"
        return None
