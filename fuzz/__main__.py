"""Search for inputs that break each target, and print the counts."""

import os
import re
import subprocess
import sys
from argparse import ArgumentParser
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

from fuzz import HERE, TARGETS, WORK

DEFAULT_SECONDS = 300


class Outcome(NamedTuple):
    target: str
    inputs: int
    edges: int
    failure: str | None  # The path of the input, or of the log if the search left none.


def run_search(target: str, seconds: int, options: list[str]) -> Outcome:
    (log := WORK / target / "log").parent.mkdir(parents=True, exist_ok=True)
    command = [sys.executable, "-m", "fuzz.search", target, f"-max_total_time={seconds}", *options]
    with log.open("w") as output:
        status = subprocess.call(command, cwd=HERE.parent, stdout=output, stderr=output)
    text = log.read_text(errors="replace")

    def last(pattern: str, default: str) -> str:
        return str([default, *re.findall(pattern, text)][-1])

    inputs, edges = int(last(r"executed_units: (\d+)", "0")), int(last(r" cov: (\d+)", "0"))
    failure = last(r"Test unit written to (.*)", str(log)) if status or not inputs else None
    return Outcome(target, inputs, edges, failure)


def main() -> None:
    parser = ArgumentParser(
        "python -m fuzz",
        description=__doc__,
        epilog=f"Other options go to libFuzzer. The targets are {', '.join(TARGETS)}.",
    )
    parser.add_argument("targets", nargs="*", metavar="TARGET", help="by default, all")
    parser.add_argument("--seconds", type=int, default=DEFAULT_SECONDS, help="for each target")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)), help="at once")
    given, options = parser.parse_known_args()
    if unknown := set(given.targets) - set(TARGETS):
        parser.error(f"no target {min(unknown)!r}; there are {', '.join(TARGETS)}")
    if min(given.seconds, given.jobs) < 1:
        parser.error("--seconds and --jobs must be at least 1")

    print("| Target | Inputs | Edges | Failure |\n|---|---|---|---|", flush=True)
    search, outcomes = partial(run_search, seconds=given.seconds, options=options), []
    with ThreadPoolExecutor(given.jobs) as threads:
        for each in threads.map(search, given.targets or TARGETS):
            outcomes.append(each)
            row = each.target, f"{each.inputs:,}", f"{each.edges:,}", each.failure or "none"
            print("|", " | ".join(row), "|", flush=True)
    inputs, failed = sum(x.inputs for x in outcomes), sum(bool(x.failure) for x in outcomes)
    print(f"\n{len(outcomes)} targets, {given.seconds} s each: {inputs:,} inputs, {failed} failed")
    sys.exit(bool(failed))


main()
