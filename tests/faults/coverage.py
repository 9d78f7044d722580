"""Chooses few cases of an operation that still fire every fault, and fire at every step."""

import os
import random
from collections import Counter

from tests.faults.cases import FAILED, MISSED, PASSED
from tests.faults.faults import QUICK_FAULTS
from tests.faults.slow_faults import FAULTS
from tests.faults.volume_operations import OPERATIONS

SEED = os.environ.get("AENV_FAULT_SEED", "8")
MAX_TRIES = 6  # Of steps for one fault, and of faults for one step.
MAX_ABSENCES = 2
SURE_FAULT = "kill-node"  # It fires at any step that is reached.


class Coverage:
    def __init__(self, operation, steps, run, earlier_results=()):
        """`run` takes a fault and a step, and returns a `CaseResult`."""
        self._operation, self._steps, self._run = operation, steps, run
        self._results = list(earlier_results)
        self._absences = Counter()

    @property
    def irregular_steps(self):
        """Those that later runs did not take, such as the last reads of a series."""
        wanted = self._steps_without(PASSED, FAILED)
        return [step for step in wanted if self._absences[step] >= MAX_ABSENCES]

    @property
    def open_steps(self):
        irregular = self.irregular_steps
        return [step for step in self._steps_without(PASSED, FAILED) if step not in irregular]

    def can_fire(self, fault):
        return bool(self._promising(fault))

    def cover_faults(self, faults):
        """Try each fault until it fires. The one with the fewest steps chooses first."""
        for fault in sorted(faults, key=lambda each: len(self._promising(each))):
            for step in self.candidates(fault)[:MAX_TRIES]:
                if self._try(fault, step) != MISSED:
                    break

    def cover_steps(self):
        """Fire a quick fault at each step that has had none, and spread the faults evenly."""
        for step in self.open_steps:
            for fault in self._faults_for(step):
                if step in self.open_steps:
                    self._try(fault, step)

    def candidates(self, fault):
        """Steps that are sure to come go first, and of those the ones that have had no fault."""
        steps, open_steps = list(self._promising(fault)), self.open_steps
        random.Random(f"{SEED} {self._operation} {fault}").shuffle(steps)
        seen = Counter()

        def rank(step):
            seen[kind := step.rpartition(".")[0]] += 1  # Or one kind could use up the tries.
            return self._absences[step], step not in open_steps, seen[kind]

        return sorted(steps, key=rank)

    def _promising(self, fault):
        return FAULTS[fault].promising_steps(OPERATIONS[self._operation], self._steps)

    def _faults_for(self, step):
        uses = Counter(each.fault for each in self._results)
        faults = [x for x in QUICK_FAULTS if step in self._promising(x)]
        faults.sort(key=lambda each: (uses[each], len(self._promising(each))))
        return [faults[0], *[SURE_FAULT] * (MAX_TRIES - 1)]

    def _try(self, fault, step):
        self._results.append(result := self._run(fault, step))
        if result.steps_instead is not None:
            self._absences.update(set(self._steps) - set(result.steps_instead))
        return result.status

    def _steps_without(self, *statuses):
        done = {each.step for each in self._results if each.status in statuses}
        return [step for step in self._steps if step not in done]
