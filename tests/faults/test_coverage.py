"""The choice of cases covers all that can fire, and the counts say if it does not. No guests."""

import json
from itertools import product
from unittest.mock import Mock

import pytest

from tests.faults import runner
from tests.faults.cases import FAILED, MISSED, PASSED, CaseResult
from tests.faults.counts import Counts, Part, require_fired
from tests.faults.coverage import MAX_ABSENCES, Coverage
from tests.faults.faults import QUICK_FAULTS
from tests.faults.impossible import IMPOSSIBLE
from tests.faults.slow_faults import FAULTS
from tests.faults.volume_operations import OPERATIONS

READS = [f"store.get.snapshots.{number}" for number in range(1, 20)]
STEPS = ["vmm.spawn.1", "vmm.restore.1", "store.put.layers.1", *READS]


def cover(fires=lambda fault, step: True, taken=STEPS):
    results = []

    def run(fault, step):
        status = PASSED if step in taken and fires(fault, step) else MISSED
        instead = None if step in taken else taken
        results.append(CaseResult("snapshot", fault, step, status, "", instead))
        return results[-1]

    coverage = Coverage("snapshot", STEPS, run)
    coverage.cover_faults(QUICK_FAULTS)
    coverage.cover_steps()
    return coverage, results


def test_one_case_serves_both_a_fault_and_a_step():
    _, results = cover()
    assert {each.fault for each in results} == set(QUICK_FAULTS)
    assert {each.step for each in results} == set(STEPS)
    assert len(results) == len(STEPS) + 1  # Two faults need the only write.


def test_a_case_that_does_not_fire_is_replaced_for_its_fault_and_for_its_step():
    coverage, _ = cover()
    first = coverage.candidates("flipped-read")[0]
    coverage, results = cover(lambda fault, step: fault != "flipped-read" or step == first)
    require_fired(QUICK_FAULTS, results)
    assert any(each.status == MISSED for each in results)
    assert {each.step for each in results if each.status == PASSED} == set(STEPS)


def test_a_fault_or_a_step_that_never_fires_is_not_covered():
    coverage, results = cover(lambda fault, step: fault != "lost-reply" and step != STEPS[0])
    assert (coverage.open_steps, coverage.irregular_steps) == ([STEPS[0]], [])
    with pytest.raises(AssertionError, match="never fired: lost-reply;"):
        require_fired(QUICK_FAULTS, results)


def test_steps_that_later_runs_do_not_take_are_named_and_cost_few_cases():
    coverage, results = cover(taken=STEPS[:-5])
    assert (coverage.open_steps, coverage.irregular_steps) == ([], STEPS[-5:])
    assert sum(each.status == MISSED for each in results) == MAX_ABSENCES


def count(statuses):
    """Count a whole matrix of one step, in which all has passed but what `statuses` names."""
    parts = []
    for operation in OPERATIONS:
        faults = [x for x in FAULTS if (operation, x) not in IMPOSSIBLE]
        found = {x: statuses.get((operation, x), PASSED) for x in faults}
        results = [CaseResult(operation, x, "a.1", found[x], "") for x in faults]
        steps = ["a.1", *statuses.get(operation, ())]
        parts.append(
            Part.parse(json.loads(json.dumps(Part.describe(operation, results, steps, []))))
        )
    return Counts(parts)


@pytest.mark.parametrize(
    ("statuses", "line"),
    [
        ({}, "Coverage is complete."),
        ({("gc", "drain"): MISSED}, "Faults not covered in gc: drain"),
        ({("gc", "drain"): FAILED}, "gc/drain/a.1: failed, "),
        ({"gc": ["b.1"]}, f"Steps: {len(OPERATIONS)} covered, 1 not, 0 that only some runs take."),
    ],
)
def test_the_counts_are_short_of_whatever_did_not_fire_and_pass(statuses, line):
    assert line in count(statuses).lines()
    assert count(statuses).is_short == bool(statuses)
    assert Counts([]).is_short


def test_only_real_pairs_are_listed_as_impossible():
    assert IMPOSSIBLE.keys() < set(product(OPERATIONS, FAULTS))


def test_a_case_whose_data_does_not_restore_has_failed(monkeypatch):
    harness = Mock(is_verification_due=False, unverified=["gc/drain/a.1", "gc/drain/b.1"])

    def verify_restorable():
        harness.case = harness.unverified.pop(0)
        assert harness.case != "gc/drain/a.1"

    harness.verify_restorable = verify_restorable
    monkeypatch.setattr(runner, "run_case", lambda _, *case: CaseResult(*case, PASSED, ""))
    cases = runner.Runner(harness, "gc")
    for step in "a.1", "b.1":
        cases.run("drain", step)
    cases.verify()
    assert ([each.status for each in cases.results], harness.unverified) == ([FAILED, PASSED], [])
    with pytest.raises(ExceptionGroup):
        cases.raise_failures()
