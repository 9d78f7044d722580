"""One operation with one fault at one step, and all that must be true afterwards."""

from e2b import SandboxException

from aenv.bench.soak import guest_probe
from tests.faults.caller import Unacknowledged
from tests.faults.director import directing
from tests.faults.faults import FAULTS
from tests.faults.operations import OPERATIONS
from tests.support.harness import eventually

RETENTION = 86_400


def discover(rig, operation_name):
    """The steps that an operation takes when nothing goes wrong."""
    if operation_name not in rig.discovered:
        rig.case = f"{operation_name}, without a fault"
        operation = OPERATIONS[operation_name](rig)
        with directing(rig.socket) as director:
            operation.perform()
        _judge(rig, operation, None)
        # What this run has fetched, the next would find in the cache.
        fetches = () if operation.empties_the_cache else ("store.get_range.",)
        rig.discovered[operation_name] = [x for x in director.steps if not x.startswith(fetches)]
    return rig.discovered[operation_name]


def run_case(rig, operation_name, fault_name, step):
    """Says how it went. No two runs take quite the same steps, so this one may never come."""
    rig.case = f"{operation_name}/{fault_name}/{step}"
    operation = OPERATIONS[operation_name](rig)
    fault = FAULTS[fault_name](rig, operation.caller)
    try:
        with directing(rig.socket, step, fault) as director:
            try:
                operation.perform()
                outcome = "acknowledged"
            except Unacknowledged as error:
                assert director.has_struck, error
                outcome = f"not acknowledged: {error}"
    finally:
        fault.heal()
    end_reason = fault.end_reason if director.has_struck else None
    if end_reason == "node_lost":
        rig.revive()
    assert rig.node.process.poll() is None, rig.unjudged_log
    _judge(rig, operation, end_reason)
    return outcome if director.has_struck else "the step did not come"


def _judge(rig, operation, end_reason):
    operation.check()
    _judge_sandbox(rig, operation, end_reason)
    for sandbox_id in operation.started:
        if _state_of(rig, sandbox_id, operation.newborn) != "running":
            _require_end(rig, sandbox_id, end_reason)
        rig.kill(sandbox_id)
    # The node goes on. This also uses up the network slot that it starts with.
    assert rig.node.create(rig.template).kill()

    def kill_strays():
        for sandbox_id in rig.running():
            _state_of(rig, sandbox_id, operation.newborn)
            rig.kill(sandbox_id)
        return not rig.node.occupants()

    eventually(kill_strays, "every VMM to end")
    rig.require_no_leaks()
    rig.require_clean_log()


def _judge_sandbox(rig, operation, end_reason):
    sandbox_id, contents = operation.sandbox_id, operation.contents
    # This waits its turn behind an order whose client has hung up.
    rig.node.api.put(
        f"{operation.path}/paused-retention", json={"pausedRetentionSeconds": RETENTION}
    )
    state = _state_of(rig, sandbox_id, {contents})
    if state is None:
        assert "running" in operation.states, "a paused sandbox has ended"
        if snapshot_id := _require_end(rig, sandbox_id, end_reason):
            assert rig.contents_of(snapshot_id) in operation.last_snapshots
        return
    assert state in operation.states
    if state == "running":  # Whatever became of the last capture, the next is complete.
        sandbox = rig.node.connect(sandbox_id)
        contents = rig.change(sandbox, contents, guest_probe.FILES[1])
        assert sandbox.pause()
    rig.promise("sandbox", sandbox_id, contents)


def _state_of(rig, sandbox_id, possible):
    """None if it has ended. One that is listed as running must answer, and rightly."""

    def observe():
        reply = rig.node.api.get(f"/sandboxes/{sandbox_id}")
        if reply.status_code == 404:
            return [None]
        if (state := reply.raise_for_status().json()["state"]) == "running":
            try:
                assert guest_probe.read(rig.node.connect(sandbox_id)) in possible
            except SandboxException:  # It may be ending.
                return None
        return [state]

    return eventually(observe, f"sandbox {sandbox_id} to answer or end")[0]


def _require_end(rig, sandbox_id, end_reason):
    """Gives its last snapshot. One that was born just before its node died leaves no record."""
    notice = rig.node.api.get(f"/sandboxes/{sandbox_id}").json()
    assert end_reason is not None, notice
    assert notice.get("endReason", "node_lost") == end_reason, notice
    return notice.get("lastSnapshotID")
