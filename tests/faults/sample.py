"""Chooses which cases run, and turns their results into a test's outcome."""

import os
import random
from collections import Counter

import pytest

from tests.faults.faults import QUICK_FAULTS
from tests.faults.operations import SANDBOX_OPERATIONS
from tests.faults.slow_faults import FAULTS, SLOW_FAULTS
from tests.faults.volume_operations import OPERATIONS, VOLUME_OPERATIONS

SEED = os.environ.get("AENV_FAULT_SEED", "8")


def default_sample(seed):
    """The sample that CI runs. A build takes as long as all of it."""
    return _preferences([name for name in SANDBOX_OPERATIONS if name != "build"], seed)


def volume_sample(seed):
    return _preferences(list(VOLUME_OPERATIONS), seed)


def _preferences(operations, seed):
    """For each operation, the faults in order of preference. The first choices all differ."""
    faults = random.Random(seed).sample(list(QUICK_FAULTS), len(QUICK_FAULTS))
    return {
        name: faults[index :: len(operations)] + faults for index, name in enumerate(operations)
    }


def slow_sample(seed):
    """For each slow fault, an operation that leaves its sandbox running and uses the store."""
    rng = random.Random(seed)
    return {fault: rng.choice(["snapshot", "fork"]) for fault in SLOW_FAULTS}


def choose_fault(operation, faults, steps):
    """The first fault that is likely to fire in this operation, or else the first of all."""
    likely = (x for x in faults if FAULTS[x].promising_steps(OPERATIONS[operation], steps))
    return next(likely, faults[0])


def order_steps(operation, fault, steps, seed):
    """Shuffle the steps that a fault applies to, with those first where it is likely to fire.

    One of each kind comes before a second of any, or reads of layers would fill a sample.
    """
    applicable = sorted(FAULTS[fault].applicable_steps(steps))
    promising = set(FAULTS[fault].promising_steps(OPERATIONS[operation], steps))
    if OPERATIONS[operation].repeats_vary:
        promising = {step for step in promising if step.endswith(".1")}
    seen = Counter()

    def rank(step):
        is_unlikely = step not in promising
        seen[kind := (is_unlikely, step.rpartition(".")[0])] += 1
        return is_unlikely, seen[kind]

    random.Random(f"{seed} {operation} {fault}").shuffle(applicable)
    return sorted(applicable, key=rank)


def skip_unless_all_fired(results):
    """Report a test as not run if a fault never fired, since its checks then prove nothing."""
    if missed := [f"{each.name} ({each.outcome})" for each in results if not each.fired]:
        others = f"; {len(results) - len(missed)} of {len(results)} cases fired and passed"
        pytest.skip(f"not run, since the fault never fired: {', '.join(missed)}{others}")


def require_any_fired(results):
    assert any(each.fired for each in results), f"no fault of the sample fired: {results}"
