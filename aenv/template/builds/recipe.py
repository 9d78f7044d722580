"""What a build is asked to do. No I/O."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from e2b_dockerfile_utils import ShellLex

from aenv.errors import InvalidRequest
from aenv.template.images.references import Login

Kind = Literal["RUN", "COPY", "ENV", "ARG", "WORKDIR", "USER"]

_REFERENCE = re.compile(r"\\\$|\$[A-Za-z_]\w*|\$\{(?:[^{}]|\{[^{}]*\})*\}", re.ASCII)


@dataclass(frozen=True)
class Step:
    """Its `repr` goes into cache keys, so what cannot change its result is left out of that."""

    kind: Kind
    args: tuple[str, ...]
    files_hash: str | None = None
    number: int = field(default=0, repr=False)
    line: int | None = field(default=None, repr=False)
    force: bool = field(default=False, repr=False)

    @property
    def place(self) -> str:
        return f"step {self.number}" + (f" (line {self.line})" if self.line else "")

    @property
    def title(self) -> str:
        """Without the values of variables, which may be secret."""
        shown = {"RUN": self.args[:1], "ENV": self.args[::2], "ARG": self.args[::2]}
        return " ".join([self.kind, *shown.get(self.kind, self.args[:2])])


@dataclass(frozen=True)
class Recipe:
    image: str | None
    template: str | None
    steps: tuple[Step, ...]
    start_command: str | None = None
    ready_command: str | None = None
    # Set if the steps are the words of a Dockerfile, with their quotes: its escape character.
    escape: str | None = None
    force: bool = field(default=False, repr=False)
    login: Login | None = field(default=None, repr=False)

    def stages(self) -> tuple[list[list[Step]], list[Step]]:
        """Runs of steps that each end in one worth caching, and the quick steps after them all."""
        stages: list[list[Step]] = [[]]
        for step in self.steps:
            stages[-1].append(step)
            if step.kind in ("RUN", "COPY"):
                stages.append([])
        return stages[:-1], stages[-1]

    def names_set_by(self, kind: Literal["ENV", "ARG"]) -> set[str]:
        return {name for step in self.steps if step.kind == kind for name in step.args[::2]}

    def expand(self, word: str, env: Mapping[str, str]) -> str:
        """Variables as Docker expands them. In a value from an SDK, all else stays as it is."""
        lexer = ShellLex(self.escape or "\\", env=env, skip_unset_env=False)
        try:
            if self.escape:
                return lexer.process_word(word)
            return _REFERENCE.sub(lambda found: lexer.process_word(found[0]), word)
        except ValueError as error:
            raise InvalidRequest(str(error)) from None
