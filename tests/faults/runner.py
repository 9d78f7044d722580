"""Runs the cases of one test. It goes on after a failure, and reports them all at the end."""

import time

from tests.faults.cases import FAILED, CaseResult, run_case


class Runner:
    def __init__(self, harness, operation):
        self.results = []
        self._harness, self._operation = harness, operation
        self._errors = []

    def run(self, fault, step):
        began = time.monotonic()
        try:
            result = run_case(self._harness, self._operation, fault, step)
        except Exception as error:
            result = CaseResult(self._operation, fault, step, FAILED, repr(error)[:200])
            self._keep(error)
        self.results.append(result)
        print(f"\n{result} ({time.monotonic() - began:.0f} s)", flush=True)
        if self._harness.is_verification_due:
            self.verify()
        return result

    def verify(self):
        """Restore what the cases have left. One whose data is lost has failed after all."""
        while count := len(self._harness.unverified):
            try:
                self._harness.verify_restorable()
            except Exception as error:
                if len(self._harness.unverified) == count:  # The restart or the collection failed.
                    raise
                for index, result in enumerate(self.results):
                    if result.name == self._harness.case:
                        self.results[index] = result._replace(status=FAILED, outcome="no restore")
                self._keep(error)

    def raise_failures(self):
        if self._errors:
            raise ExceptionGroup(f"cases of {self._operation} failed", self._errors)

    def _keep(self, error):
        harness = self._harness
        error.add_note(f"To run it again: AENV_FAULTS={harness.case}\n{harness.unchecked_log}")
        error.add_note(f"The node's exit status: {harness.node.process.poll()}")
        self._errors.append(error)
        harness.reset()
