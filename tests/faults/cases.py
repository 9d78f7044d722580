"""Runs a case, which is one operation with one fault at one step, and checks what it leaves."""

from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

from e2b import SandboxException

from aenv.bench.soak import guest_probe
from aenv.bench.soak.model import with_part
from tests.faults.client import Unacknowledged
from tests.faults.injector import run_injector
from tests.faults.slow_faults import FAULTS
from tests.faults.volume_operations import OPERATIONS
from tests.support.harness import eventually

RETENTION = 86_400
PASSED, FAILED, MISSED = "passed", "failed", "did not fire"


class CaseResult(NamedTuple):
    operation: str
    fault: str
    step: str
    status: str
    outcome: str
    steps_instead: list[str] | None = None  # Those that it took, if it never reached its own.

    @property
    def name(self):
        return f"{self.operation}/{self.fault}/{self.step}"

    def __str__(self):
        return f"{self.name}: {self.status}, {self.outcome}"


def discover_steps(harness, operation_name):
    """Return the steps that an operation takes without a fault."""
    if operation_name not in harness.steps_by_operation:
        if OPERATIONS[operation_name].reads_whole_store:  # No later run finds less in it.
            harness.verify_restorable()
            harness.node.api.post("/gc").raise_for_status()
        harness.case = f"{operation_name}, without a fault"
        operation = OPERATIONS[operation_name](harness)
        with run_injector(harness.socket) as injector:
            operation.perform()
        _check(harness, operation, None)
        # What this run has fetched, the next would find in the cache.
        fetches = () if operation.starts_cold else ("store.get_range.",)
        harness.steps_by_operation[operation_name] = [
            x for x in injector.steps if not x.startswith(fetches)
        ]
        print(f"\nThe steps of {operation_name}:", *harness.steps_by_operation[operation_name])
    return harness.steps_by_operation[operation_name]


def run_case(harness, operation_name, fault_name, step):
    """Run a case and make every check, whether or not its fault fires.

    No two runs take quite the same steps, so this one may never be reached.
    """
    harness.case = f"{operation_name}/{fault_name}/{step}"
    with harness.clustered() if FAULTS[fault_name].needs_peer else nullcontext():
        operation = OPERATIONS[operation_name](harness)
        fault = FAULTS[fault_name](harness, operation.client, step)
        try:
            with run_injector(harness.socket, step, fault) as injector:
                try:
                    operation.perform()
                    outcome = "acknowledged"
                except Unacknowledged as error:
                    assert injector.reached_target, error
                    outcome = f"not acknowledged: {error}"
                if injector.withdraw_target():
                    fault.finish()
            if injector.reached_target:
                fault.check()
        finally:
            fault.clean_up()
    end_reason = fault.end_reason if fault.fired else None
    if end_reason == "node_lost":
        harness.ensure_running()
    assert harness.node.process.poll() is None, harness.unchecked_log
    _check(harness, operation, end_reason)
    result = partial(CaseResult, operation_name, fault_name, step)
    if not injector.reached_target:
        return result(MISSED, "the step was not reached", injector.steps)
    return result(PASSED, outcome) if fault.fired else result(MISSED, "it had no effect")


def _check(harness, operation, end_reason):
    operation.check()
    _check_sandbox(harness, operation, end_reason)
    for sandbox_id in operation.started:
        if _verified_state(harness, sandbox_id, operation.new_contents) != "running":
            _require_end(harness, sandbox_id, end_reason)
        harness.kill(sandbox_id)
    # The node still works. This also uses up the network slot that it starts with.
    assert harness.node.create(harness.template).kill()

    def kill_remaining():
        for sandbox_id in harness.running():
            _verified_state(harness, sandbox_id, operation.new_contents)
            harness.kill(sandbox_id)
        return not harness.node.occupants()

    eventually(kill_remaining, "every VMM to end")
    operation.check_at_rest()
    harness.require_no_leaks()
    harness.require_clean_log()


def _check_sandbox(harness, operation, end_reason):
    sandbox_id, possible = operation.sandbox_id, operation.possible_contents
    # This queues behind any command whose client has hung up.
    harness.node.api.put(
        f"{operation.path}/paused-retention", json={"pausedRetentionSeconds": RETENTION}
    )
    state = _verified_state(harness, sandbox_id, possible)
    if state is None:
        assert operation.states != {"paused"}, "a paused sandbox has ended"
        reason = harness.node.api.get(operation.path).json().get("endReason")
        if "killed" in operation.states and reason in ("killed", None):
            return
        if snapshot_id := _require_end(harness, sandbox_id, end_reason):
            assert harness.contents_of(snapshot_id) in operation.last_snapshots
        return
    assert state in operation.states
    if state == "running":  # Whatever became of the last capture, the next is complete.
        sandbox, part = harness.node.connect(sandbox_id), guest_probe.FILES[1]
        digest = harness.change(sandbox, operation.contents, part)[part]
        possible = {with_part(each, part, digest) for each in possible}
        assert sandbox.pause()
    harness.expect_restorable("sandbox", sandbox_id, *possible)


def _verified_state(harness, sandbox_id, possible):
    """Return a sandbox's state, or None if it has ended. A running one must hold the right data."""

    def observe():
        reply = harness.node.api.get(f"/sandboxes/{sandbox_id}")
        if reply.status_code == 404:
            return [None]
        if (state := reply.raise_for_status().json()["state"]) == "running":
            try:
                assert guest_probe.read(harness.node.connect(sandbox_id)) in possible
            except SandboxException:  # It may be ending.
                return None
        return [state]

    return eventually(observe, f"sandbox {sandbox_id} to answer or end")[0]


def _require_end(harness, sandbox_id, end_reason):
    """Check why a sandbox ended, and return its last snapshot.

    One that started just before its node died leaves no record.
    """
    notice = harness.node.api.get(f"/sandboxes/{sandbox_id}").json()
    assert end_reason is not None, notice
    assert notice.get("endReason", "node_lost") == end_reason, notice
    return notice.get("lastSnapshotID")
