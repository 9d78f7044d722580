"""The outcome of a whole run."""

import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from aenv.bench.context import NotRun
from aenv.bench.levels import UNFINISHED, Level, describe_error
from aenv.bench.rows import Row, breakdown_markdown, markdown

log = logging.getLogger(__name__)


@dataclass
class Report:
    vmm: str
    emulated: bool
    hardware: str
    rows: list[Row] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)  # The error, by scenario.
    not_run: dict[str, str] = field(default_factory=dict)  # The reason, by scenario.
    unfinished: str | None = None  # Why the run has not reached its end.
    signal: int | None = None  # The one that interrupted it.
    # The rest is only for `--report`.
    facts: dict[str, str] = field(default_factory=dict)
    busy_share: float = 0  # Of the host's CPUs, before the run.
    sweeps: dict[str, list[Level]] = field(default_factory=dict)

    async def measure(self, name: str, scenario: Callable[[], Awaitable[list[Row]]]) -> None:
        log.info("measuring: %s", name)
        start = time.monotonic()
        try:
            rows = await scenario()
            table = markdown(rows)  # This fails on a row without samples.
        except NotRun as reason:
            log.warning("%s was not run: %s", name, reason)
            self.not_run[name] = str(reason)
            return
        except Exception as error:  # One scenario's failure must not cost the others' rows.
            log.exception("the scenario %s failed", name)
            self.failures[name] = describe_error(error)
        else:
            log.info("%s took %.0f s\n%s", name, time.monotonic() - start, table)
            self.rows.extend(rows)
        self.not_run.pop(name, None)

    async def sweep(self, name: str, run: Callable[[], Awaitable[None]]) -> bool:
        """Run a sweep, which fills in its levels, and return whether it had no error."""
        log.info("sweeping: %s", name)
        levels, stopped_by = self.sweeps[name], None
        try:
            await run()
        except NotRun as reason:
            log.warning("the sweep %s was not run: %s", name, stopped_by := str(reason))
        except Exception as error:
            log.exception("the sweep %s failed", name)
            self.failures[f"{name} sweep"], stopped_by = describe_error(error), "the sweep failed"
        for level in levels:
            if level.stopped_by == UNFINISHED:
                level.stopped_by = stopped_by
            for message, count in level.errors.most_common(3):
                log.error("%s failed %d times: %s", level.name, count, message)
        return f"{name} sweep" not in self.failures and not any(x.errors for x in levels)

    @property
    def emulation_note(self) -> str:
        if "outer VM" in self.vmm:
            return (
                "The whole host is an emulated VM, whose clock runs slow: "
                "the times are no real times, and say nothing about KVM."
            )
        return "Guests are emulated: the times say nothing about KVM."

    @property
    def levels(self) -> list[Level]:
        return [level for levels in self.sweeps.values() for level in levels]

    def exit_status(self, *, check: bool) -> int:
        if self.signal:
            return 128 + self.signal
        has_failed = bool(self.failures) or any(level.errors for level in self.levels)
        return int(has_failed or (check and any(row.met is False for row in self.rows)))

    def as_json(self) -> dict[str, object]:
        sweeps = {name: [x.as_json() for x in levels] for name, levels in self.sweeps.items()}
        return {**vars(self), "rows": [row.as_json() for row in self.rows], "sweeps": sweeps}

    def as_text(self) -> str:
        heading = f"{self.vmm} on {self.hardware}"
        if self.emulated:
            heading += f"\n{self.emulation_note}"
        if self.unfinished:
            heading += f"\nIncomplete: {self.unfinished}."
        parts = [heading, markdown(self.rows)]
        if any(row.breakdown for row in self.rows):
            parts.append(breakdown_markdown(self.rows))
        parts += (f"The scenario {name} FAILED: {why}" for name, why in self.failures.items())
        parts += (f"The scenario {name} was not run: {why}" for name, why in self.not_run.items())
        return "\n\n".join(parts)
