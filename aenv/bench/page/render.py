"""Turns a report into its page."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from importlib.resources import files

from aenv.bench import sweeps
from aenv.bench.levels import Level
from aenv.bench.page import plots
from aenv.bench.page.privacy import redact
from aenv.bench.report import Report
from aenv.bench.rows import MIN_SAMPLES, Series, medians_markdown, table

MAX_CHARACTERS = 65_536  # GitHub's limit for an issue or a comment.
MAX_ERROR_LINES = 40
MIN_HISTOGRAM_SAMPLES = 10
BUSY_SHARE = 0.2  # Of the host's CPUs, above which other work is worth a warning.

_SECTIONS = {
    "create": (
        "Create",
        "A round sends that many creates at once, each from its own thread. Each is timed from its "
        "call to its **reply**, when the sandbox takes commands, and on to the end of its "
        "**first command**.",
    ),
    "pause": (
        "Pause and resume",
        "The guest has run one command. A pause is timed to its **reply**, when its snapshot is "
        "durable in the store. A resume is timed from its own call. One **at once** continues the "
        "VMM that the pause left stopped, if the node kept it. One **in a new VMM** loads the "
        "snapshot from the node's cache, as any later resume does. Its node has `keep_stopped` "
        "set to 0.",
    ),
    "fork": (
        "Fork",
        "One call forks a running guest that has run one command, through `aenv.client`. It is "
        "timed, with its capture, to its **reply**, when all children take commands, and on until "
        "the end of **all first commands**, which run at once. n counts forks, and a fork fails if "
        "one child does.",
    ),
    "density": (
        "Density",
        "Sandboxes are added to one node. Each runs a small Python test suite and then idles, so "
        "it may sleep on disk. **Memory** is one reading of the node's cgroup, with its VMMs, page "
        "cache, kernel memory and swap, once it is stable or has had "
        f"{sweeps.SETTLE_TIMEOUT:.0f} s to settle. **Each** is the rise over the empty node, "
        f"divided by the sandboxes. Then each runs a command, up to {sweeps.MAX_WORKING} at a "
        "time, which wakes it and is timed to its end.",
    ),
}
_TARGETS = (
    "The benchmark's usual scenarios, most beside a bare VMM that does the same from plain files. "
    "A target bounds the ratio of the two results, or the result if there is nothing beside it. "
    "Each result is the middle of its n samples, and with fewer than 5 only a rough figure. "
    "`docs/reference/performance.md` gives their method."
)


def render(report: Report) -> str:
    """Return the page. Only rows of `--only` could make it too long, so they are what is cut."""
    shown = len(report.rows)
    while len(page := "\n\n".join(_blocks(report, shown)) + "\n") > MAX_CHARACTERS and shown:
        shown = shown * 9 // 10
    return page


def _blocks(report: Report, rows_shown: int) -> Iterator[str]:
    yield _marked(report, f"# aenv benchmark: {report.vmm}")
    yield from _warnings(report)
    yield "## Host and versions"
    yield table([["What", "This run"], *([name, _cell(x)] for name, x in report.facts.items())])
    for name, levels in report.sweeps.items():
        title, method = _SECTIONS[name]
        yield from (f"## {title}", method)
        yield from _density(report, levels) if name == "density" else _times(report, levels)
        yield from _rates(report, levels)
        yield from _unfinished(levels)
    yield from _targets(report, rows_shown)
    yield from _errors(report)
    yield from ("## Method", _text("method.md"), "## Other systems", _text("peers.md"))


def _warnings(report: Report) -> Iterator[str]:
    if report.emulated:
        yield f"> **{report.emulation_note}**"
    if report.unfinished:
        yield f"> **Incomplete: {report.unfinished}.** The page has what was measured until then."
    if count := _count_errors(report).total():
        yield f"> **Partly failed: {count:,} {'error' if count == 1 else 'errors'}**, listed below."
    if report.busy_share > BUSY_SHARE:
        yield f"> **Busy host:** other work took {report.busy_share:.0%} of its CPUs at the start."
    if levels := report.levels:
        done = sum(level.stopped_by is None for level in levels)
        others = " The others are listed, with the reasons." * (done < len(levels))
        yield f"{done} of {len(levels)} levels ran to their end.{others}"


def _times(report: Report, levels: Sequence[Level]) -> Iterator[str]:
    if not (levels := [level for level in levels if level.attempts or level.failed]):
        return
    lines = [[_marked(report, "Level"), "Time to", "n", "Failed", *_SPREAD]]
    by_span: dict[str, dict[str, Series]] = {}
    for level in levels:
        for span, series in level.times.items():
            counts = str(len(series.samples)), str(level.failed[span])
            spread = (plots.duration(x) if x is not None else "-" for x in _spread(series))
            lines.append([level.name, span, *counts, *spread])
            if series.samples:
                by_span.setdefault(span, {})[level.name] = series
    yield table(lines)
    drawn = {
        _marked(report, f"Time to {span}"): plots.percentile_bars(rows)
        for span, rows in by_span.items()
    }
    for span, rows in list(by_span.items())[-1:]:
        drawn[_marked(report, f"Time to {span}")].append(plots.LEGEND)
        if rows := {name: x for name, x in rows.items() if len(x.samples) >= MIN_HISTOGRAM_SAMPLES}:
            drawn[_marked(report, f"Histogram of the time to {span}")] = plots.histograms(rows)
    yield from _figure(drawn)


def _rates(report: Report, levels: Sequence[Level]) -> Iterator[str]:
    lines = [[_marked(report, "Level"), "Rounds", "Sandboxes a second", "Client CPU for each"]]
    for level in levels:
        if seconds := level.readings.get(sweeps.SECONDS):
            count = level.size * len(seconds)
            client = plots.duration(1000 * sum(level.readings[sweeps.CLIENT_SECONDS]) / count)
            lines.append([level.name, str(len(seconds)), f"{count / sum(seconds):.2f}", client])
    if lines[1:]:
        yield table(lines)


def _density(report: Report, levels: Sequence[Level]) -> Iterator[str]:
    lines, bars = [[_marked(report, "Level"), "Asleep", "Memory", "Each"]], {}
    for level in levels:
        if sweeps.USED_MIB in level.readings:
            names = sweeps.ASLEEP, sweeps.USED_MIB, sweeps.ADDED_MIB
            asleep, used, added = (level.readings[name][0] for name in names)
            bars[level.name] = used, f"{used:,.0f} MiB"
            each = f"{added / level.size:.1f} MiB"
            lines.append([level.name, f"{asleep:.0f}", bars[level.name][1], each])
    if bars:
        yield table(lines)
        yield from _figure({_marked(report, "Memory"): plots.bars(bars)})
    awake = Series("", [x for level in levels for x in level.readings.get(sweeps.AWAKE_MIB, ())])
    if awake.samples:
        spread = (f"{x:.1f} MiB" if x is not None else "-" for x in _spread(awake))
        row = ["a guest and its VMM, right after its tests", str(len(awake.samples)), *spread]
        yield table([[_marked(report, "Private memory"), "n", *_SPREAD], row])
    yield from _times(report, levels)


def _targets(report: Report, shown: int) -> Iterator[str]:
    if report.rows or report.not_run:
        yield from ("## Targets", _TARGETS)
    if shown:
        yield medians_markdown(report.rows[:shown], _marked(report, "Row"))
    if left_out := len(report.rows) - shown:
        yield f"{left_out} more rows do not fit into an issue. `--json` prints them all."
    if report.not_run:
        yield "\n".join(_left_out("Not run", report.not_run))


def _errors(report: Report) -> Iterator[str]:
    if errors := _count_errors(report):
        shown = errors.most_common(MAX_ERROR_LINES)
        lines = [f"{count:>5} in {error}" for error, count in shown]
        if others := errors.total() - sum(count for _, count in shown):
            lines.append(f"{others:>5} others")
        yield from ("## Errors", "Paths, addresses and ids are left out.", _code(lines))


def _count_errors(report: Report) -> Counter[str]:
    errors = Counter(f"{name}: {redact(error)}" for name, error in report.failures.items())
    for name, levels in report.sweeps.items():
        for level in levels:
            for error, count in level.errors.items():
                errors[f"{name}, {level.name}: {redact(error)}"] += count
    return errors


_SPREAD = "min", *(f"p{percent}" for percent in MIN_SAMPLES), "max"


def _spread(series: Series) -> list[float | None]:
    return [min(series.samples, default=None), *map(series.supported, [*MIN_SAMPLES, 100])]


def _left_out(verdict: str, reasons: Mapping[str, str]) -> list[str]:
    """List the reasons, each with all the names that share it."""
    names: dict[str, list[str]] = {}
    for name, reason in reasons.items():
        names.setdefault(reason, []).append(f"**{name}**")
    return [f"- {verdict}: {', '.join(each)} ({reason})" for reason, each in names.items()]


def _unfinished(levels: Sequence[Level]) -> Iterator[str]:
    begun = {x.name: x.stopped_by for x in levels if x.stopped_by and x.has_results}
    others = {x.name: x.stopped_by for x in levels if x.stopped_by and not x.has_results}
    if lines := _left_out("Cut short", begun) + _left_out("Not run", others):
        yield "\n".join(lines)


def _figure(drawn: Mapping[str, list[str]]) -> Iterator[str]:
    if drawn:
        yield _code(["\n\n".join("\n".join([title, *lines]) for title, lines in drawn.items())])


def _marked(report: Report, heading: str) -> str:
    """Every table and plot says so, since it may be quoted by itself."""
    return heading + " (emulated)" * report.emulated


def _code(lines: Sequence[str]) -> str:
    return "\n".join(["```text", *lines, "```"])


def _cell(text: str) -> str:
    """Keep what the host says of itself from being read as markup."""
    return "".join(f"\\{each}" if each in "\\|`*<[" else each for each in " ".join(text.split()))


def _text(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8").strip()
