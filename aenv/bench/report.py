"""The outcome of a whole run."""

import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from aenv.bench.context import NotRun
from aenv.bench.rows import Row, breakdown_markdown, markdown

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Report:
    vmm: str
    emulated: bool
    hardware: str
    rows: list[Row] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)  # The error, by scenario.
    not_run: dict[str, str] = field(default_factory=dict)  # The reason, by scenario.

    async def measure(self, name: str, scenario: Callable[[], Awaitable[list[Row]]]) -> None:
        log.info("measuring: %s", name)
        start = time.monotonic()
        try:
            rows = await scenario()
            table = markdown(rows)  # This fails on a row without samples.
        except NotRun as reason:
            log.warning("%s was not run: %s", name, reason)
            self.not_run[name] = str(reason)
        except Exception as error:  # One scenario's failure must not cost the others' rows.
            log.exception("the scenario %s failed", name)
            self.failures[name] = f"{type(error).__name__}: {error}"
        else:
            log.info("%s took %.0f s\n%s", name, time.monotonic() - start, table)
            self.rows.extend(rows)

    @property
    def misses_a_target(self) -> bool:
        return any(row.met is False for row in self.rows)

    def as_json(self) -> dict[str, object]:
        return {**vars(self), "rows": [row.as_json() for row in self.rows]}

    def as_text(self) -> str:
        heading = f"{self.vmm} on {self.hardware}"
        if self.emulated:
            heading += "\nGuests are emulated: the times say nothing about KVM."
        parts = [heading, markdown(self.rows)]
        if any(row.breakdown for row in self.rows):
            parts.append(breakdown_markdown(self.rows))
        parts += (f"The scenario {name} FAILED: {why}" for name, why in self.failures.items())
        parts += (f"The scenario {name} was not run: {why}" for name, why in self.not_run.items())
        return "\n\n".join(parts)
