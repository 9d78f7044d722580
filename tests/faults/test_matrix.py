"""A sample of the matrix, or the cases that `AENV_FAULTS` names.

See docs/internals/fault-testing.md.
"""

import itertools
import os
import random
from fnmatch import fnmatch

import pytest

from tests.faults.cases import MISSED, discover_steps
from tests.faults.counts import require_fired
from tests.faults.coverage import SEED, Coverage
from tests.faults.faults import QUICK_FAULTS
from tests.faults.impossible import IMPOSSIBLE
from tests.faults.runner import Runner
from tests.faults.slow_faults import FAULTS, SLOW_FAULTS
from tests.faults.volume_operations import OPERATIONS

pytestmark = [pytest.mark.vm, pytest.mark.timeout(0)]  # Each of a case's waits has a timeout.

PATTERN = os.environ.get("AENV_FAULTS")
MAX_STEPS = int(os.environ.get("AENV_FAULT_STEPS", 1 << 30))
OPERATION, FAULT, STEP, *_ = [*(PATTERN or "").split("/"), "*", "*"]

# Every run takes these steps, so none is spent on discovering them.
DEFAULT_SAMPLE = [
    "create/kill-new-vmm/guest.send.hello.1",
    "pause/failing-store/store.put.snapshots.1",
    "resume/full-cache/store.get_range.layers.1",
    "snapshot/hang-up-before/vmm.save.1",
    "fork/kill-node/store.put.snapshots.1",
    "gc/kill-vmm/store.walk.layers.1",
]


def slow_sample():
    """A quick fault for each operation but `build`, and an operation for each slow fault."""
    rng = random.Random(SEED)
    faults = itertools.cycle(rng.sample(list(QUICK_FAULTS), len(QUICK_FAULTS)))
    for operation in OPERATIONS:
        if operation != "build":
            yield operation, next(x for x in faults if (operation, x) not in IMPOSSIBLE)
    for fault in SLOW_FAULTS:
        yield rng.choice(["snapshot", "fork"]), fault


def named_pairs():
    pairs = itertools.product(OPERATIONS, FAULTS)
    return [pair for pair in pairs if fnmatch(pair[0], OPERATION) and fnmatch(pair[1], FAULT)]


if PATTERN:

    @pytest.mark.parametrize(("operation", "fault"), named_pairs())
    def test_the_named_cases(harness, operation, fault):
        runner, steps = Runner(harness, operation), discover_steps(harness, operation)
        ordered = Coverage(operation, steps, runner.run).candidates(fault)
        ordered += [x for x in FAULTS[fault].applicable_steps(steps) if x not in ordered]
        for step in [each for each in ordered if fnmatch(each, STEP)][:MAX_STEPS]:
            runner.run(fault, step)
        runner.raise_failures()
        if (missed := [str(x) for x in runner.results if x.status == MISSED]) or not runner.results:
            pytest.skip(f"not run, since the fault never fired: {missed or 'no such step'}")

else:

    @pytest.mark.parametrize("case", DEFAULT_SAMPLE)
    def test_nothing_acknowledged_is_lost_and_nothing_leaks(harness, case):
        operation, fault, step = case.split("/")
        (runner := Runner(harness, operation)).run(fault, step)
        runner.raise_failures()
        require_fired([fault], runner.results)

    @pytest.mark.slow
    @pytest.mark.parametrize(("operation", "fault"), list(slow_sample()))
    def test_nor_without_a_fault_or_at_a_step_that_is_discovered(harness, operation, fault):
        runner, steps = Runner(harness, operation), discover_steps(harness, operation)
        Coverage(operation, steps, runner.run).cover_faults([fault])
        runner.raise_failures()
        require_fired([fault], runner.results)
