"""Every fault in every operation, and a fault at every step. It runs only if it is named.

See docs/internals/fault-testing.md.
"""

from functools import cache

import pytest

from tests.faults.cases import discover_steps
from tests.faults.counts import PROPERTY, Part, require_fired
from tests.faults.coverage import Coverage
from tests.faults.faults import QUICK_FAULTS
from tests.faults.impossible import IMPOSSIBLE
from tests.faults.runner import Runner
from tests.faults.slow_faults import SLOW_FAULTS
from tests.faults.volume_operations import OPERATIONS

pytestmark = [pytest.mark.vm, pytest.mark.timeout(0)]  # Each of a case's waits has a timeout.

QUICK = "quick"  # The quick faults, and the steps that the slow ones have left.
LONGEST = "build", "volume-fork", "volume-resume", "volume-upload-paused"


def parts():
    """One process takes a whole operation. The longest start first, so that all end together."""
    for operation in dict.fromkeys([*LONGEST, *OPERATIONS]):
        for part in *SLOW_FAULTS, QUICK:
            if (operation, part) not in IMPOSSIBLE:
                group = pytest.mark.xdist_group(operation)
                yield pytest.param(operation, part, id=f"{operation}/{part}", marks=group)


@pytest.fixture(scope="module")
def passed_before():
    """For each operation, the results of its parts that have passed in this process."""
    return cache(lambda _: [])


@pytest.fixture(scope="module")
def harness_for(start_harness):
    return cache(lambda _: start_harness())


@pytest.fixture
def shared_harness(harness_for, operation):
    """The collector has its own store, or each record that other cases left would be a step."""
    return harness_for(OPERATIONS[operation].reads_whole_store)


@pytest.mark.parametrize(("operation", "part"), list(parts()))
def test_matrix(harness, passed_before, record_property, operation, part):
    runner, steps = Runner(harness, operation), discover_steps(harness, operation)
    coverage = Coverage(operation, steps, runner.run, passed_before(operation))
    faults = list(QUICK_FAULTS) if part == QUICK else [part]
    possible = [fault for fault in faults if (operation, fault) not in IMPOSSIBLE]
    assert not [fault for fault in faults if fault not in possible and coverage.can_fire(fault)]

    coverage.cover_faults(possible)
    if part == QUICK:
        coverage.cover_steps()
    runner.verify()

    irregular = coverage.irregular_steps
    wanted = [step for step in steps if step not in irregular] if part == QUICK else None
    record_property(PROPERTY, Part.describe(operation, runner.results, wanted, irregular))
    runner.raise_failures()
    require_fired(possible, runner.results)
    assert part != QUICK or not coverage.open_steps, "no fault fired at these steps"
    passed_before(operation).extend(runner.results)
