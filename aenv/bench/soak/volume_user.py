"""A simulated user who also has a volume, with a writer, readers, content calls and versions."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from aenv.bench.soak import guest_probe
from aenv.bench.soak.client import LIFETIME, Client
from aenv.bench.soak.cluster import Cluster
from aenv.bench.soak.model import UPLOADED, WRITTEN, Contents, Loss, VolumeModel
from aenv.bench.soak.teams import Team
from aenv.bench.soak.user import MAX_FILE_SIZE, Choice, User

MAX_VERSIONS = 3  # Named ones. With more, the volume is checked and replaced.


class Origin(NamedTuple):
    """The volume of which all others are clones."""

    id: str
    contents: Contents


async def make_origin(client: Client) -> Origin:
    volume_id, digests = await client.create_volume(), []
    for part in guest_probe.VOLUME_FILES:
        await client.upload(volume_id, part, content := guest_probe.pattern(part))
        digests.append(guest_probe.digest(content))
    return Origin(volume_id, tuple(digests))


class VolumeUser(User):
    def __init__(self, name: str, cluster: Cluster, team: Team, origin: Origin) -> None:
        super().__init__(name, cluster, team)
        self._origin = origin

    async def check_all(self) -> int:
        count = await super().check_all()
        async with self._turn:
            if self._model.volume:
                await self._checker.compare_volume(self._model.volume)
        return count

    async def clean_up(self) -> None:
        """Delete the volume first, since sandboxes and snapshots must outlive it."""
        if self._model.volume:
            await self._checker.check_and_delete_volume(self._model.volume, self._template)
        await super().clean_up()

    async def _step(self) -> None:
        if not (volume := await self._usable_volume()):
            return
        # Most of the time it has a writer.
        if not volume.writer and self._has_room and self._rng.random() < 1 / 2:
            await self._perform("mount rw", partial(self._mount, volume, "rw"), None)
        elif self._rng.random() < 1 / 2:
            choices = self._volume_choices(volume)
            ((kind, _, operation),) = self._rng.choices(choices, [x for _, x, _ in choices])
            await self._perform(kind, operation, None)
        else:
            await super()._step()

    async def _usable_volume(self) -> VolumeModel | None:
        """Return a volume of which all is known. One in doubt is checked and replaced."""
        volume = self._model.volume
        if volume and (volume.is_in_doubt or len(volume.versions) > MAX_VERSIONS):
            await self._checker.check_and_delete_volume(volume, self._template)
            for sandbox_id, expected in list(self._model.sandboxes.items()):
                if len(expected.contents) > 1:  # It mounted the volume in doubt.
                    await self._checker.check_and_kill(sandbox_id)
        if not self._model.volume:
            await self._perform("clone a volume", self._clone, None)
        return self._model.volume

    def _pick_sandbox(self) -> str:
        writer = self._model.volume and self._model.volume.writer
        return writer if writer and self._rng.random() < 1 / 2 else super()._pick_sandbox()

    def _choices(self, sandbox_id: str, state: str) -> list[Choice]:
        mode = self._model.sandboxes[sandbox_id].mount_mode
        may_write = state == "running" and mode in ("rw", "private")
        write = "write to a volume", 12 * may_write, partial(self._change, WRITTEN, sandbox_id)
        return [*super()._choices(sandbox_id, state), write]

    def _volume_choices(self, volume: VolumeModel) -> list[Choice]:
        has_room, version = self._has_room, self._rng.choice([None, *volume.versions])
        return [
            ("upload", 4, partial(self._upload, volume)),
            ("download", 2, partial(self._checker.compare_volume, volume)),
            ("commit a volume", 2, partial(self._name_version, volume)),
            ("mount ro", 2 * has_room, partial(self._mount, volume, "ro", version)),
            ("mount private", has_room, partial(self._mount, volume, "private", version)),
            ("mount as a second writer", bool(volume.writer), partial(self._contend, volume)),
        ]

    async def _clone(self) -> None:
        volume_id = await self._client.create_volume(source=self._origin.id)
        self._model.volume = VolumeModel(volume_id, {self._origin.contents})

    async def _mount(self, volume: VolumeModel, mode: str, version: int | None = None) -> None:
        name = f"{volume.id}:{mode}" if version is None else f"{volume.id}@{version}:{mode}"
        with _doubting(volume), self._model.mounting(volume, self._template, mode, version) as new:
            new.append(await self._client.create(self._template, name))

    async def _contend(self, volume: VolumeModel) -> None:
        """Ask for a writable mount, which only the writer's end may grant."""
        writer, mount = str(volume.writer), {"name": volume.id, "path": guest_probe.MOUNT_PATH}
        body = {"templateID": self._template, "timeout": LIFETIME, "metadata": self._client.tag}
        with _doubting(volume):
            reply = await self._client.http("POST", "/v2/sandboxes", **body, volumeMounts=[mount])
            if reply.status_code == 409 and writer in reply.json()["message"]:
                return
            second = reply.raise_for_status().json()["sandboxID"]
        volume.is_disturbed = True  # So the second is killed, as an untracked one.
        await self._checker.compare(writer, resume=False)
        if volume.writer:
            raise Loss(f"volume {volume.id} has two writers: {writer} and {second}")

    async def _upload(self, volume: VolumeModel) -> None:
        content = self._rng.randbytes(self._rng.randint(1, MAX_FILE_SIZE))
        with _doubting(volume), self._model.uploading(volume, guest_probe.digest(content)):
            await self._client.upload(volume.id, UPLOADED, content)

    async def _name_version(self, volume: VolumeModel) -> None:
        path, name = f"/volumes/{volume.id}/versions", f"v{self._rng.getrandbits(48):x}"
        with _doubting(volume), self._model.naming_version(volume) as numbers:
            reply = await self._client.http("POST", path, name=name)
            numbers.append(reply.raise_for_status().json()["version"])


@contextmanager
def _doubting(volume: VolumeModel) -> Iterator[None]:
    """Leave the volume in doubt, unless the request in the body is answered."""
    volume.is_disturbed = True
    yield
    volume.is_disturbed = False
