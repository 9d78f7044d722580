"""Every operation under every fault at every step, or a seeded sample.

See docs/internals/fault-testing.md.
"""

import itertools
import os
import random
from collections import Counter
from fnmatch import fnmatch

import pytest

from tests.faults.cases import discover, run_case
from tests.faults.faults import FAULTS
from tests.faults.operations import OPERATIONS
from tests.faults.seed import SEED

pytestmark = pytest.mark.vm

WANTED = os.environ.get("AENV_FAULTS")
MOST_STEPS = int(os.environ.get("AENV_FAULT_STEPS", 1 << 30 if WANTED else 1))
OPERATION, FAULT, STEP, *_ = [*(WANTED or "*").split("/"), "*", "*"]


def pairs():
    if WANTED:
        every = itertools.product(OPERATIONS, FAULTS)
        return [pair for pair in every if all(map(fnmatch, pair, [OPERATION, FAULT]))]
    cheap = [name for name in OPERATIONS if name != "build"]  # It takes as long as all of those.
    return list(zip(cheap, random.Random(SEED).sample(list(FAULTS), len(cheap)), strict=True))


def in_seeded_order(steps, seed):
    """One of each kind comes before a second of any, or reads of layers would fill a sample."""
    seen = Counter()

    def repeats(step):
        seen[kind := step.rpartition(".")[0]] += 1
        return seen[kind]

    return sorted(random.Random(seed).sample(sorted(steps), len(steps)), key=repeats)


@pytest.mark.timeout(0)  # It grows with the steps, and each of its waits has a limit.
@pytest.mark.parametrize(("operation", "fault"), pairs())
def test_nothing_acknowledged_is_lost_and_nothing_leaks(rig, operation, fault):
    suitable = (step for step in discover(rig, operation) if step.startswith(FAULTS[fault].steps))
    if not (steps := [step for step in suitable if fnmatch(step, STEP)]):
        pytest.skip(f"{operation} has no such step for {fault}")
    for step in in_seeded_order(steps, f"{SEED} {operation} {fault}")[:MOST_STEPS]:
        try:
            outcome = run_case(rig, operation, fault, step)
        except Exception as error:
            error.add_note(f"To run it again: AENV_FAULTS={rig.case}\n{rig.unjudged_log}")
            raise
        print(f"\n{rig.case} (one of {len(steps)}): {outcome}")
        rig.audit_if_due()
