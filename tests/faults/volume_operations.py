"""The requests that hold, commit or write to a volume, and what each must leave behind."""

import pytest
from e2b import SandboxException

from aenv.bench.soak import guest_probe
from aenv.bench.soak.model import UPLOADED, WRITTEN, with_part
from tests.faults.operations import (
    LIFETIME,
    SANDBOX_OPERATIONS,
    Fork,
    Operation,
    Pause,
    Resume,
    Snapshot,
)


class OnVolume(Operation):
    """A request that has a volume. Its sandbox is the writer, with a write that is not synced."""

    has_writer = True

    def new_sandbox(self):
        harness, self.volumes = self.harness, self.harness.volumes
        self.volume = self.volumes.create(f"volume-{harness.new_seed()}")
        self.committed = {self.volumes.FIRST_CONTENTS}  # What the newest version may hold.
        if not self.has_writer:
            return super().new_sandbox()
        sandbox_id, contents = harness.new_sandbox(self.volume)
        contents = harness.change(self.node.connect(sandbox_id), contents, WRITTEN)
        self.committed.add(contents[WRITTEN:])  # A crash of its guest commits too.
        return sandbox_id, contents

    def check(self):
        super().check()
        assert self.volumes.read_newest(self.volume) in self.committed

    def check_at_rest(self):
        """A writer that is left is paused, so it has committed, and it still holds the volume."""
        if self.has_writer and self.node.api.get(self.path).is_success:
            self.committed = {each[WRITTEN:] for each in self.possible_contents}
            with pytest.raises(SandboxException, match=self.sandbox_id):
                self.volumes.mount(self.volume)
            assert self.volumes.read_newest(self.volume) in self.committed
        else:
            listed = {x["volumeID"]: x["holderID"] for x in self.node.api.get("/volumes").json()}
            assert listed[self.volume] is None
            found = self.volumes.read_as_writer(self.volume)
            assert found in self.committed
            self.committed = {found}
        self.harness.expect_restorable("volume", self.volume, *self.committed)


class Committing(OnVolume):
    """A request that has committed the writer's view once it is acknowledged."""

    def perform(self):
        super().perform()
        self.committed = {self.contents[WRITTEN:]}


class Mount(OnVolume):
    has_writer = False

    def perform(self):
        self.new_contents = {self.harness.template_contents + self.volumes.FIRST_CONTENTS}
        reply = self.client.post(
            "/v2/sandboxes",
            templateID=self.harness.template,
            timeout=LIFETIME,
            volumeMounts=[{"name": self.volume, "path": guest_probe.MOUNT_PATH}],
        )
        self.started.append(reply["sandboxID"])


class Commit(OnVolume):
    def perform(self):
        self.client.post(f"/volumes/{self.volume}/versions", name="named")
        self.committed = {self.contents[WRITTEN:]}


class PauseWriter(Committing, Pause):
    pass


class SnapshotWriter(Committing, Snapshot):
    pass


class ForkWriter(OnVolume, Fork):
    pass


class ResumeWriter(OnVolume, Resume):
    def prepare(self):
        super().prepare()
        self.committed = {self.contents[WRITTEN:]}


class KillWriter(OnVolume):
    def perform(self):
        self.states.add("killed")
        self.harness.may_be_killed.add(self.sandbox_id)
        self.client.request("DELETE", self.path)
        self.states, self.committed = {"killed"}, {self.contents[WRITTEN:]}


class Upload(OnVolume):
    """Replaces a file with a content call, which also commits what the writer has written."""

    has_writer = False
    uploaded = None
    is_acknowledged = False

    @property
    def possible_contents(self):
        if not self.has_writer:
            return {self.contents}
        changed = with_part(self.contents, UPLOADED, self.uploaded)
        return {changed} if self.is_acknowledged else {changed, self.contents}

    def perform(self):
        content = guest_probe.pattern(self.harness.new_seed())
        self.uploaded = guest_probe.digest(content)
        view = self.contents[WRITTEN:] if self.has_writer else self.volumes.FIRST_CONTENTS
        changed = view[0], self.uploaded
        self.committed.add(changed)
        self.client.request("PUT", guest_probe.upload_url(self.volume, UPLOADED), content)
        self.is_acknowledged, self.committed = True, {changed}


class UploadToRunning(Upload):
    has_writer = True


class UploadToPaused(UploadToRunning):
    starts_paused = True

    def prepare(self):
        super().prepare()
        self.client.post(f"/sandboxes/{self.sandbox_id}/pause")
        self.committed = {self.contents[WRITTEN:]}

    def perform(self):
        self.states = {"paused"}
        super().perform()


VOLUME_OPERATIONS = {
    "volume-mount": Mount,
    "volume-commit": Commit,
    "volume-pause": PauseWriter,
    "volume-resume": ResumeWriter,
    "volume-snapshot": SnapshotWriter,
    "volume-fork": ForkWriter,
    "volume-kill": KillWriter,
    "volume-upload": Upload,
    "volume-upload-running": UploadToRunning,
    "volume-upload-paused": UploadToPaused,
}
OPERATIONS = SANDBOX_OPERATIONS | VOLUME_OPERATIONS
