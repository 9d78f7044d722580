"""A kill that waits behind another command, in virtual time."""

from unittest.mock import MagicMock

import pytest
import trio

from aenv.sandbox.sandbox import KILL_TIMEOUT, Sandbox
from aenv.storage.records import SandboxSettings, VolumeMount


@pytest.mark.parametrize(
    ("mode", "discard_writes", "is_aborted"),
    [("rw", False, False), ("rw", True, True), ("private", False, True)],
)
async def test_it_ends_no_vmm_whose_memory_has_writes_to_commit(
    autojump_clock, mode, discard_writes, is_aborted
):
    mount = VolumeMount(volume_id="id", name="data", path="/data", mode=mode, version=1)
    record = MagicMock(settings=SandboxSettings(template_id="base", volumes=(mount,)))
    sandbox = Sandbox(MagicMock(), record, MagicMock())  # It has no task, so no command ends.
    sandbox.runtime.machine = MagicMock()
    with trio.move_on_after(2 * KILL_TIMEOUT):
        await sandbox.kill(discard_writes=discard_writes)
    assert sandbox.machine.abort.called == is_aborted
