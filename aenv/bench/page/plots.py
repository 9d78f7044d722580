"""Plots made of text, which survive pasting and read the same in a terminal."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

from aenv.bench.rows import Series

WIDTH = 40
SHADES = {50: "█", 95: "▓", 99: "▒", 100: "░"}
LEGEND = "█ to p50   ▓ to p95   ▒ to p99   ░ to max"
HEIGHTS = " ▁▂▃▄▅▆▇█"


def duration(milliseconds: float) -> str:
    """Format a time with at most three digits."""
    value, unit = (milliseconds / 1000, "s") if milliseconds >= 999.5 else (milliseconds, "ms")
    decimals = 0 if value >= 99.95 else 1 if value >= 9.995 or unit == "ms" else 2
    return f"{value:.{decimals}f} {unit}"


def bars(rows: Mapping[str, tuple[float, str]]) -> list[str]:
    """Draw a bar for each label's value, with its text behind it."""
    longest = max(value for value, _ in rows.values())
    return _labelled(
        {name: f"{'█' * _columns(value, longest)} {text}" for name, (value, text) in rows.items()}
    )


def percentile_bars(rows: Mapping[str, Series]) -> list[str]:
    """Draw a bar from zero to each maximum. Its shade changes at each supported percentile."""
    longest, lines = max(max(series.samples) for series in rows.values()), {}
    for name, series in rows.items():
        bar = ""
        for percent, shade in SHADES.items():
            if (value := series.supported(percent)) is not None:
                bar = bar.ljust(_columns(value, longest), shade)
        middle = series.supported(50)
        lines[name] = f"{bar} " + (f"p50 {duration(middle)}, " if middle is not None else "")
        lines[name] += f"max {duration(max(series.samples))}"
    return _labelled(lines)


def histograms(rows: Mapping[str, Series]) -> list[str]:
    """Draw how each row's times are spread, over one logarithmic axis of whole decades."""
    exponents = {name: [math.log10(x) for x in series.samples] for name, series in rows.items()}
    low = math.floor(min(map(min, exponents.values())))
    decades = math.floor(max(map(max, exponents.values()))) + 1 - low
    step, lines = max(1, WIDTH // decades), {}
    for name, values in exponents.items():
        counts = Counter(int((value - low) * step) for value in values)
        scale = (len(HEIGHTS) - 1) / max(counts.values())
        lines[name] = "".join(HEIGHTS[math.ceil(counts[x] * scale)] for x in range(decades * step))
    ticks = [10.0**exponent for exponent in range(low, low + decades + 1)]
    labels = (f"{x / 1000:g} s" if x >= 1000 else f"{x:g} ms" for x in ticks)
    axis = ["┼".ljust(step, "─") * decades + "┤", "".join(x.ljust(step) for x in labels)]
    return _labelled(lines, axis)


def _columns(value: float, longest: float) -> int:
    return max(1, round(WIDTH * value / longest)) if longest > 0 else 1


def _labelled(lines: Mapping[str, str], below: Sequence[str] = ()) -> list[str]:
    width = max(map(len, lines))
    pairs = [*lines.items(), *(("", line) for line in below)]
    return [f"{name:>{width}}  {line}".rstrip() for name, line in pairs]
