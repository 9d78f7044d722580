"""Makes the volumes of the matrix, and reads them back through sandboxes."""

from functools import cached_property

from aenv.bench.soak import guest_probe
from aenv.bench.soak.model import WRITTEN
from tests.support.harness import run

SIZE_MB = 64
# The freeze empties the journal, so that the device is whole while it is mounted.
FSCK = "fsfreeze -f {0}; trap 'fsfreeze -u {0}' EXIT; e2fsck -fn $(findmnt -no SOURCE {0})"


class Volumes:
    FIRST_CONTENTS = tuple(
        guest_probe.digest(guest_probe.pattern(f"first {part}"))
        for part in guest_probe.VOLUME_FILES
    )

    def __init__(self, node, template):
        self._node, self._template = node, template

    def create(self, name):
        """Make a volume that holds `FIRST_CONTENTS`, and return its id."""
        return self._create(name=name, source=self._origin)

    def mount(self, name):
        return self._node.create(self._template, volume_mounts={guest_probe.MOUNT_PATH: name})

    def read_newest(self, volume):
        sandbox = self.mount(f"{volume}:ro")
        contents = guest_probe.read(sandbox)
        sandbox.kill()
        return contents[WRITTEN:]

    def read_as_writer(self, volume):
        """Read a volume, which must be free and pass a check of its file system."""
        sandbox = self.mount(volume)
        contents = guest_probe.read(sandbox)
        run(sandbox, FSCK.format(guest_probe.MOUNT_PATH), user="root")
        assert sandbox.kill()
        return contents[WRITTEN:]

    @cached_property
    def _origin(self):
        """Made at its first use, since the default sample has no volumes."""
        volume = self._create(name="origin", sizeMB=SIZE_MB)
        for part in guest_probe.VOLUME_FILES:
            url = guest_probe.upload_url(volume, part)
            self._node.api.put(url, content=guest_probe.pattern(f"first {part}")).raise_for_status()
        return volume

    def _create(self, **body):
        return self._node.api.post("/volumes", json=body).raise_for_status().json()["volumeID"]
