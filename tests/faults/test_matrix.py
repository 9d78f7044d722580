"""Every operation under every fault at every step, or a seeded sample.

See docs/internals/fault-testing.md.
"""

import itertools
import os
from fnmatch import fnmatch

import pytest

from tests.faults import sample
from tests.faults.cases import CaseResult, discover_steps, run_case
from tests.faults.slow_faults import FAULTS
from tests.faults.volume_operations import OPERATIONS

pytestmark = pytest.mark.vm

PATTERN = os.environ.get("AENV_FAULTS")
MAX_STEPS = int(os.environ.get("AENV_FAULT_STEPS", 1 << 30 if PATTERN else 1))
OPERATION, FAULT, STEP, *_ = [*(PATTERN or "*").split("/"), "*", "*"]


def parameters():
    """An operation, and the faults of which one is injected into it."""
    if not PATTERN:
        quick = [pytest.param(*x, id=x[0]) for x in sample.default_sample(sample.SEED).items()]
        slow = {x[0]: x for x in sample.volume_sample(sample.SEED).items()}
        slow |= {fault: (x, [fault]) for fault, x in sample.slow_sample(sample.SEED).items()}
        return quick + [pytest.param(*slow[x], id=x, marks=pytest.mark.slow) for x in slow]
    return [
        pytest.param(operation, [fault], id=f"{operation}-{fault}")
        for operation, fault in itertools.product(OPERATIONS, FAULTS)
        if fnmatch(operation, OPERATION) and fnmatch(fault, FAULT)
    ]


@pytest.fixture(scope="module")
def all_results():
    return []


@pytest.mark.timeout(0)  # It grows with the steps, and each of its waits has a timeout.
@pytest.mark.parametrize(("operation", "faults"), parameters())
def test_nothing_acknowledged_is_lost_and_nothing_leaks(harness, all_results, operation, faults):
    all_steps = discover_steps(harness, operation)
    fault = sample.choose_fault(operation, faults, all_steps)
    ordered = sample.order_steps(operation, fault, all_steps, sample.SEED)
    steps = [step for step in ordered if fnmatch(step, STEP)]
    results = [] if steps else [CaseResult(f"{operation}/{fault}/{STEP}", False, "no such step")]
    for step in steps[:MAX_STEPS]:
        try:
            results.append(run_case(harness, operation, fault, step))
        except Exception as error:
            error.add_note(f"To run it again: AENV_FAULTS={harness.case}\n{harness.unchecked_log}")
            error.add_note(f"The node's exit status: {harness.node.process.poll()}")
            raise
        print(f"\n{harness.case} (one of {len(steps)}): {results[-1].outcome}")
        harness.verify_if_due()
    all_results += results
    sample.skip_unless_all_fired(results)


@pytest.mark.skipif(bool(PATTERN), reason="AENV_FAULTS replaces the default sample")
def test_the_default_sample_fired_a_fault(all_results):
    if not all_results:
        pytest.skip("no case of the sample ran to its end")
    sample.require_any_fired(all_results)
