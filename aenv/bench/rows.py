"""The benchmark's samples and result rows, and their tables."""

import math
import statistics
import time
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeVar

T = TypeVar("T")
Unit = Literal["ms", "KiB", "MiB", "MB/s", "%", "count", "/s"]

# With so many samples, the true percentile is below their maximum with 95% confidence.
MIN_SAMPLES = {percent: math.ceil(math.log(0.05, percent / 100)) for percent in (50, 95, 99)}


@dataclass(frozen=True)
class Series:
    label: str
    samples: list[float] = field(default_factory=list)

    @property
    def p50(self) -> float:
        return statistics.median(self.samples)

    @property
    def p95(self) -> float:
        return self.percentile(95)

    def percentile(self, percent: int) -> float:
        """The least sample that so many in a hundred do not exceed."""
        return sorted(self.samples)[math.ceil(percent * len(self.samples) / 100) - 1]

    def supported(self, percent: int) -> float | None:
        """A percentile of `MIN_SAMPLES` if there are enough samples, or for 100 the maximum."""
        if len(self.samples) < MIN_SAMPLES.get(percent, 1):
            return None
        return self.p50 if percent == 50 else self.percentile(percent)

    async def time(self, work: Awaitable[T]) -> T:
        """Await the work, and add its duration in milliseconds as a sample."""
        start = time.perf_counter()
        result = await work
        self.samples.append((time.perf_counter() - start) * 1000)
        return result

    def as_json(self) -> dict[str, object]:
        return {"label": self.label, "p50": self.p50, "p95": self.p95, "count": len(self.samples)}


class Breakdown(NamedTuple):
    """Where the time of an operation went. breakdown.py says what counts as whose."""

    aenv: Series
    vmm: Series
    guest: Series

    def as_json(self) -> dict[str, object]:
        return {name: series.as_json() for name, series in self._asdict().items()}


@dataclass(frozen=True)
class Row:
    """One result. Its target bounds the ratio of the medians, or with no baseline the median."""

    name: str
    unit: Unit
    measured: Series
    baseline: Series | None = None
    at_most: float | None = None
    at_least: float | None = None
    breakdown: Breakdown | None = None

    @property
    def figure(self) -> float:
        return self.measured.p50 / (self.baseline.p50 if self.baseline else 1)

    @property
    def met(self) -> bool | None:
        if self.at_most is not None:
            return self.figure <= self.at_most
        return None if self.at_least is None else self.figure >= self.at_least

    def as_json(self) -> dict[str, object]:
        return {
            "name": self.name,
            "unit": self.unit,
            "measured": self.measured.as_json(),
            "baseline": self.baseline and self.baseline.as_json(),
            "ratio": self.baseline and self.figure,
            "at_most": self.at_most,
            "at_least": self.at_least,
            "met": self.met,
            "breakdown": self.breakdown and self.breakdown.as_json(),
        }


def markdown(rows: Sequence[Row]) -> str:
    """Format a table that reads well in a terminal and in the docs."""
    lines = [["Row", "p50", "p95", "n", "Beside", "p50", "p95", "Ratio", "Target"]]
    for row in rows:
        ours = [*_percentiles(row.measured, row.unit), str(len(row.measured.samples))]
        beside = [""] * 4
        if base := row.baseline:
            beside = [base.label, *_percentiles(base, row.unit), _ratio_text(row)]
        lines.append([row.name, *ours, *beside, _target_text(row)])
    return table(lines)


def medians_markdown(rows: Sequence[Row], heading: str) -> str:
    """Format a narrower table, without the percentiles that so few samples do not support."""
    lines = [[heading, "Result", "n", "Beside", "Ratio", "Target"]]
    for row in rows:
        ours, beside = (
            [_format(row.measured.p50, row.unit), str(len(row.measured.samples))],
            ["", ""],
        )
        if base := row.baseline:
            beside = [f"{base.label}: {_format(base.p50, row.unit)}", _ratio_text(row)]
        lines.append([row.name, *ours, *beside, _target_text(row)])
    return table(lines)


def breakdown_markdown(rows: Sequence[Row]) -> str:
    """Format a table of the rows that have a breakdown."""
    lines = [["Medians of", "Whole", "aenv", "VMM", "Guest"]]
    for row in rows:
        if row.breakdown:
            medians = (_format(series.p50, row.unit) for series in (row.measured, *row.breakdown))
            lines.append([row.name, *medians])
    return table(lines)


def compare(ours: Sequence[Row], theirs: Sequence[Row], label: str) -> list[Row]:
    """Put each row beside the same row of another release."""
    others = {row.name: Series(label, row.measured.samples) for row in theirs}
    return [Row(x.name, x.unit, x.measured, others[x.name]) for x in ours if x.name in others]


def drop_warm_up(*all_series: Series) -> None:
    for series in all_series:
        del series.samples[0]


def table(lines: Sequence[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    cells = [list(map(str.ljust, line, widths)) for line in lines]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


def _percentiles(series: Series, unit: Unit) -> tuple[str, str]:
    return _format(series.p50, unit), _format(series.p95, unit)


def _format(value: float, unit: Unit) -> str:
    number = f"{value:.0f}" if abs(value) >= 100 or value % 1 == 0 else f"{value:.1f}"
    return number if unit == "count" else f"{number} {unit}"


def _ratio_text(row: Row) -> str:
    return f"{row.figure:.{3 if row.figure < 0.2 else 2}f}"


def _target_text(row: Row) -> str:
    sign, bound = ("≤", row.at_most) if row.at_most is not None else ("≥", row.at_least)
    if bound is None:
        return ""
    amount = f"{bound:g}" if row.baseline else _format(bound, row.unit)
    return f"{sign} {amount}: {'met' if row.met else 'MISSED'}"
