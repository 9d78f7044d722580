"""Adds up what the parts of the whole matrix have covered."""

from collections import Counter
from itertools import product
from typing import NamedTuple

from tests.faults.cases import FAILED, MISSED, PASSED, CaseResult
from tests.faults.impossible import IMPOSSIBLE
from tests.faults.slow_faults import FAULTS
from tests.faults.volume_operations import OPERATIONS

PROPERTY = "matrix"


class Part(NamedTuple):
    """What one test reports. Only an operation's last part knows its steps."""

    operation: str
    results: list[CaseResult]
    steps: list[str] | None
    irregular_steps: list[str]

    @staticmethod
    def describe(operation, results, steps, irregular_steps):
        """Give it as JSON's types, since it passes between processes and into the record."""
        cases = [[x.fault, x.step, x.status, x.outcome] for x in results]
        return [operation, cases, steps, irregular_steps if steps else []]

    @classmethod
    def parse(cls, described):
        operation, cases, *steps = described
        return cls(operation, [CaseResult(operation, *each) for each in cases], *steps)


class Counts:
    """A pair or a step is covered by a case whose fault fired, and whose checks all passed."""

    def __init__(self, parts):
        self._results = [result for part in parts for result in part.results]
        passed = [each for each in self._results if each.status == PASSED]
        self._pairs = set(product(OPERATIONS, FAULTS)) - IMPOSSIBLE.keys()
        self._open_pairs = self._pairs - {(x.operation, x.fault) for x in passed}
        self._steps = {(part.operation, step) for part in parts for step in part.steps or ()}
        self._open_steps = self._steps - {(x.operation, x.step) for x in passed}
        self._irregular = {(x.operation, step) for x in parts for step in x.irregular_steps}
        self._unknown = OPERATIONS.keys() - {operation for operation, _ in self._steps}

    @property
    def is_short(self):
        return bool(self._open_pairs or self._open_steps or self._unknown)

    def lines(self):
        for reason in dict.fromkeys(IMPOSSIBLE.values()):
            pairs = [pair for pair, why in IMPOSSIBLE.items() if why == reason]
            yield f"Can never fire, since {reason}: {' '.join(map('/'.join, pairs))}"
        yield from _by_operation("Steps that only some runs take", self._irregular)
        yield from _by_operation("Faults not covered", self._open_pairs)
        yield from _by_operation("Steps not covered", self._open_steps)
        yield from (str(each) for each in self._results if each.status == FAILED)
        if self._unknown:
            yield f"Steps not counted yet: those of {' '.join(sorted(self._unknown))}"
        pairs, steps = len(self._open_pairs), len(self._open_steps)
        cases = Counter(each.status for each in self._results)
        yield (
            f"Pairs: {len(self._pairs) - pairs} covered, {pairs} not, "
            f"{len(IMPOSSIBLE)} that can never fire."
        )
        yield (
            f"Steps: {len(self._steps) - steps} covered, {steps} not, "
            f"{len(self._irregular)} that only some runs take."
        )
        yield (
            f"Cases: {cases.total()} run, {cases[PASSED]} fired and passed, {cases[FAILED]} "
            f"failed, {cases[MISSED]} passed without firing."
        )
        yield "Coverage is SHORT." if self.is_short else "Coverage is complete."


def require_fired(faults, results):
    """A case whose fault did not fire proves nothing of that fault."""
    silent = set(faults) - {each.fault for each in results if each.status == PASSED}
    tried = [str(each) for each in results if each.fault in silent]
    assert not silent, f"never fired: {' '.join(sorted(silent))}; tried: {tried}"


def _by_operation(title, pairs):
    for operation in OPERATIONS:
        if names := sorted(name for owner, name in pairs if owner == operation):
            yield f"{title} in {operation}: {' '.join(names)}"
