"""A build's recipe: its base, steps and start command. No I/O."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from aenv.build_plan import Plan
from aenv.image_names import UPLOADED, Login, Name

Kind = Literal["RUN", "COPY", "ENV", "ARG", "WORKDIR", "USER"]


@dataclass(frozen=True)
class Step:
    """One build step. Its `repr` is in cache keys, so it omits what cannot change the result."""

    kind: Kind
    args: tuple[str, ...]
    files_hash: str | None = None
    number: int = field(default=0, repr=False)
    line: int | None = field(default=None, repr=False)
    force: bool = field(default=False, repr=False)

    @property
    def location(self) -> str:
        return f"step {self.number}" + (f" (line {self.line})" if self.line else "")

    @property
    def title(self) -> str:
        """The step as the log shows it, without the values of variables, which may be secret."""
        shown = {"RUN": self.args[:1], "ENV": self.args[::2], "ARG": self.args[::2]}
        return " ".join([self.kind, *shown.get(self.kind, self.args[:2])])


@dataclass(frozen=True)
class Recipe:
    image: str | None
    template: str | None
    steps: tuple[Step, ...]
    start_command: str | None = None
    ready_command: str | None = None
    # Set if the steps are a Dockerfile's words with their quotes, as the first release sends them.
    escape: str | None = None
    plan: Plan | None = None  # A Dockerfile, in place of the base and the steps.
    run_entrypoint: bool = False
    systemd: bool = False
    disk_only: bool = False
    force: bool = field(default=False, repr=False)
    login: Login | None = field(default=None, repr=False)
    logins: Mapping[str, Login] = field(default_factory=dict, repr=False)  # By registry.
    secrets: Mapping[str, bytes] = field(default_factory=dict, repr=False)

    def login_for(self, image: str | None) -> Login | None:
        if not (image and self.logins) or image.startswith(UPLOADED):
            return self.login
        return self.logins.get(Name.parse(image).registry, self.login)

    def stages(self) -> tuple[list[list[Step]], list[Step]]:
        """Split the steps into stages that each end in a RUN or COPY, and the cheap rest."""
        stages: list[list[Step]] = [[]]
        for step in self.steps:
            stages[-1].append(step)
            if step.kind in ("RUN", "COPY"):
                stages.append([])
        return stages[:-1], stages[-1]

    def names_set_by(self, kind: Literal["ENV", "ARG"]) -> set[str]:
        return {name for step in self.steps if step.kind == kind for name in step.args[::2]}
