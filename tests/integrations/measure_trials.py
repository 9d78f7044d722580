"""Not a test: `scripts/bench-trials` runs this to time Harbor's trials of a Compose task."""

import re
from datetime import datetime

import pytest

from tests.integrations.harbor_jobs import TWO_SERVICES, outcome, run_job, write_task

TRIALS, TARGET = 8, 5


def began(trial, phase):
    return datetime.fromisoformat(trial[phase]["started_at"])


@pytest.mark.timeout(0)
def test_measure(docker_node, tmp_path):
    write_task(tmp_path / "tasks/two-services", docker_node.image, TWO_SERVICES)
    trials = run_job(docker_node, tmp_path, "job", f"--n-attempts={TRIALS}", "--n-concurrent=1")
    assert list(map(outcome, trials)) == [1] * TRIALS
    trials.sort(key=lambda trial: began(trial, "environment_setup"))
    # A trial is ready once its health check has passed, in a container, and its agent can begin.
    first, *rest = (
        (began(x, "agent_setup") - began(x, "environment_setup")).total_seconds() for x in trials
    )
    log = (trials[0]["folder"] / "trial.log").read_text()
    build = float(re.search(r"aenv: built .* in ([\d.]+) s", log)[1])
    print(f"\nthe build: {build:.1f} s\nthe first trial, without it: {first - build:.1f} s")
    print(f"the others: {', '.join(f'{seconds:.1f}' for seconds in rest)} s")
    print(
        f"the slowest of them is {(first - build) / max(rest):.1f} times sooner (target: {TARGET})"
    )
