"""The pairs of operation and fault that can never fire, and why."""

from tests.faults.faults import READS, WRITES
from tests.faults.slow_faults import FAULTS


def _faults_of(prefixes):
    return [name for name, fault in FAULTS.items() if fault.step_prefixes == prefixes]


_REASONS = [
    ("it makes no call to the store", ["create"], _faults_of(("store.",))),
    ("it writes nothing to the store", ["create"], _faults_of(WRITES)),
    ("it reads nothing from the store", ["create", "fork", "volume-fork"], _faults_of(READS)),
    ("its only read, of a new name, finds nothing", ["snapshot"], _faults_of(READS)),
    ("no guest runs before it", ["resume", "volume-resume", "volume-upload-paused"], ["kill-vmm"]),
    (
        "it starts no VMM",
        [
            *("pause", "snapshot", "gc", "volume-commit", "volume-pause", "volume-snapshot"),
            *("volume-kill", "volume-upload-running"),
        ],
        ["kill-new-vmm"],
    ),
]
IMPOSSIBLE = {
    (operation, fault): reason
    for reason, operations, faults in _REASONS
    for operation in operations
    for fault in faults
}
