"""What each sandbox, snapshot and volume must contain, given the answers so far. It has no I/O.

An operation that was cut off may or may not have happened, so the model holds sets of what is
possible. Beginning an operation widens them, and its acknowledgement narrows them again.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from itertools import product
from typing import Literal, NamedTuple

REMEMBERED_ENDS = 1000

# A digest for each part: a live process's memory, then each file.
Contents = tuple[str, ...]
# The last parts of a sandbox with a volume: the file that guests write, and that of content calls.
WRITTEN, UPLOADED = 4, 5
State = Literal["running", "paused", "killed"]


class Loss(Exception):
    """A broken promise."""


class Worker(NamedTuple):
    node_id: str
    number: int


class SavedSnapshot(NamedTuple):
    sandbox_id: str | None
    contents: Contents


@dataclass
class SandboxModel:
    contents: set[Contents]
    # What its last snapshot may hold. None stands for one that nobody was promised.
    fallbacks: set[Contents | None]
    deaths_before: int  # How many workers had died when it was last seen.
    worker: Worker | None = None  # None while it could be on any.
    states: set[State] = field(default_factory=lambda: {"running"})
    is_recorded: bool = False  # Until then, it may vanish with its node.
    # Each is None until it has been seen, after the last request that may set it.
    end_at: str | None = None
    on_timeout: str | None = None
    is_resuming: bool = False  # Whether such a request may still be under way.
    was_called_gone: bool = False
    mount_mode: str | None = None  # As last seen.


@dataclass
class VolumeModel:
    id: str
    contents: set[Contents]  # What its newest version may hold.
    versions: dict[int, Contents] = field(default_factory=dict)  # Those that were named.
    writer: str | None = None
    is_disturbed: bool = False  # By a request that may yet change it, or has taken hold of it.

    @property
    def is_in_doubt(self) -> bool:
        return self.is_disturbed or len(self.contents) > 1


class Model:
    def __init__(self, deaths: Sequence[Worker]) -> None:
        """Start empty. `deaths` has each worker that was killed or fenced, and grows."""
        self.sandboxes: dict[str, SandboxModel] = {}
        self.snapshots: dict[str, SavedSnapshot] = {}
        self.volume: VolumeModel | None = None
        self._deaths = deaths
        self._is_draining = False
        self._ended: deque[str] = deque(maxlen=REMEMBERED_ENDS)

    # Operations. The body of a `with` is the request, and raises unless it is acknowledged.

    @contextmanager
    def creating(self, snapshot_id: str) -> Iterator[list[str]]:
        """Expect a new sandbox, whose id the body adds to the list."""
        contents = self.snapshots[snapshot_id].contents
        with self._starting({contents}, {contents}) as started:
            yield started

    @contextmanager
    def forking(self, sandbox_id: str) -> Iterator[list[str]]:
        """Expect children. A fork's snapshot is committed in the background, if at all."""
        source = self.sandboxes[sandbox_id]
        source.fallbacks |= source.contents
        with self._starting(source.contents, {None, *source.contents}) as started:
            yield started

    @contextmanager
    def changing(self, sandbox_id: str, part: int, digest: str) -> Iterator[None]:
        expected = self.sandboxes[sandbox_id]
        changed = {with_part(each, part, digest) for each in expected.contents}
        expected.contents |= changed
        expected.fallbacks |= changed  # A stop or a drain captures it unasked.
        self._allow_for_drain()
        yield
        expected.contents = changed

    @contextmanager
    def pausing(self, sandbox_id: str) -> Iterator[None]:
        expected = self.sandboxes[sandbox_id]
        expected.states.add("paused")
        with self._committing(expected), self._committing_volume(sandbox_id):
            yield
        expected.states = {"paused"}

    @contextmanager
    def resuming(self, sandbox_id: str) -> Iterator[None]:
        expected = self.sandboxes[sandbox_id]
        if "paused" in expected.states:
            expected.states.add("running")
            expected.worker = None
        expected.end_at, expected.is_resuming = None, True
        yield
        expected.states, expected.is_resuming = {"running"}, False

    @contextmanager
    def snapshotting(self, sandbox_id: str) -> Iterator[list[str]]:
        """Expect a new snapshot, whose id the body adds to the list."""
        expected, taken = self.sandboxes[sandbox_id], list[str]()
        with self._committing(expected), self._committing_volume(sandbox_id):
            yield taken
        (contents,) = expected.contents
        self.snapshots |= dict.fromkeys(taken, SavedSnapshot(sandbox_id, contents))

    @contextmanager
    def rolling_back(self, sandbox_id: str, snapshot_id: str) -> Iterator[None]:
        expected, contents = self.sandboxes[sandbox_id], self.snapshots[snapshot_id].contents
        with self._committing_volume(sandbox_id), self.resuming(sandbox_id):
            expected.contents.add(contents)
            expected.fallbacks.add(contents)  # The store learns of it with the node's next batch.
            self._allow_for_drain()
            yield
        expected.contents = {contents}

    @contextmanager
    def killing(self, sandbox_id: str) -> Iterator[None]:
        self.sandboxes[sandbox_id].states.add("killed")
        with self._committing_volume(sandbox_id):
            yield
        self.forget_sandbox(sandbox_id)
        self._ended.append(sandbox_id)

    @contextmanager
    def mounting(
        self, volume: VolumeModel, snapshot_id: str, mode: str, version: int | None = None
    ) -> Iterator[list[str]]:
        """Expect a new sandbox with a version of the volume, by default the newest."""
        own = self.snapshots[snapshot_id].contents
        with self._starting(possible := set[Contents](), {own}) as started:
            yield started
            views = volume.contents if version is None else {volume.versions[version]}
            possible |= {own + view for view in views}
        if mode == "rw":
            (volume.writer,) = started

    @contextmanager
    def uploading(self, volume: VolumeModel, digest: str) -> Iterator[None]:
        """Expect a content write. It reaches the writer, and commits that one's writes too."""
        writer, part = volume.writer, UPLOADED - WRITTEN
        alone = {with_part(each, part, digest) for each in volume.contents}
        views = self._views(writer) if writer else set()
        joint = {with_part(each, part, digest) for each in views}
        volume.contents |= alone | views | joint
        with self.changing(writer, UPLOADED, digest) if writer else nullcontext():
            yield
        volume.contents = joint if writer and not self._was_hit(writer) else joint | alone

    @contextmanager
    def naming_version(self, volume: VolumeModel) -> Iterator[list[int]]:
        """Expect a commit on request, whose number the body adds to the list."""
        numbers = list[int]()
        with self._committing_volume(volume.writer) if volume.writer else nullcontext():
            yield numbers
        if not volume.is_in_doubt:
            volume.versions |= dict.fromkeys(numbers, min(volume.contents))

    @contextmanager
    def draining(self) -> Iterator[None]:
        """Expect a drain, which commits the writes of a writer that it moves."""
        self._is_draining = True
        self._allow_for_drain()
        yield
        self._is_draining = False

    def forget_sandbox(self, sandbox_id: str) -> None:
        self.sandboxes.pop(sandbox_id, None)
        if volume := self._written_by(sandbox_id):
            volume.writer = None

    def forget_snapshot(self, snapshot_id: str) -> None:
        """Drop a snapshot from the model, before it is deleted."""
        contents = self.snapshots.pop(snapshot_id).contents
        for expected in self.sandboxes.values():
            if contents in expected.fallbacks:
                expected.fallbacks.add(None)

    # Observations. Each raises `Loss` if the model rules it out.

    def observe_state(
        self, sandbox_id: str, state: str, worker: Worker, deaths_before: int
    ) -> None:
        """Check a sandbox's state. `deaths_before` must be counted before the request."""
        expected = self.sandboxes[sandbox_id]
        if expected.was_called_gone:
            raise Loss(f"sandbox {sandbox_id} is {state}, after a call was told that it is gone")
        if state not in expected.states:
            raise Loss(f"sandbox {sandbox_id} is {state}, not {_either(expected.states)}")
        if len(expected.states) == 1:  # Otherwise a request may still be under way.
            expected.worker, expected.deaths_before = worker, deaths_before

    def observe_deadline(self, sandbox_id: str, end_at: str, on_timeout: str) -> None:
        """Check that only a request has changed when and how a sandbox times out."""
        expected = self.sandboxes[sandbox_id]
        if expected.on_timeout not in (None, on_timeout):
            raise Loss(f"on_timeout of {sandbox_id} is {on_timeout}, not {expected.on_timeout}")
        expected.on_timeout = on_timeout
        if expected.states == {"running"} and not expected.is_resuming:
            if expected.end_at not in (None, end_at):
                raise Loss(f"sandbox {sandbox_id} ends at {end_at}, not {expected.end_at}")
            expected.end_at = end_at

    def observe_contents(self, sandbox_id: str, contents: Contents) -> None:
        if contents not in (possible := self.sandboxes[sandbox_id].contents):
            raise Loss(f"sandbox {sandbox_id} holds {contents}, not {_either(possible)}")

    def observe_mount(self, sandbox_id: str, mode: str | None) -> None:
        """Check that the writer, and no other sandbox, has a writable mount."""
        self.sandboxes[sandbox_id].mount_mode = mode
        if (is_writer := self._written_by(sandbox_id) is not None) != (mode == "rw"):
            role = "the writer" if is_writer else "not the writer"
            raise Loss(f"sandbox {sandbox_id} is {role}, and its mount is {mode}")

    def observe_download(self, volume: VolumeModel, contents: Contents, *, is_calm: bool) -> None:
        """Check what content calls read: a writer's view, or the newest version if none answers."""
        possible = self._views(volume.writer) if volume.writer else set()
        if not (volume.writer and is_calm and not self._was_hit(volume.writer)):
            possible |= volume.contents
        # Each file takes a call of its own.
        check_volume(volume.id, contents, set(product(*zip(*possible, strict=True))))

    def observe_listed(self, sandbox_id: str) -> None:
        if sandbox_id in self._ended:
            raise Loss(f"sandbox {sandbox_id} is listed after it was killed or lost")

    def observe_end(self, sandbox_id: str, reason: str | None) -> SandboxModel:
        """Check that a sandbox may have ended, and drop it. No reason means it was not found."""
        expected, was_hit = self.sandboxes[sandbox_id], self._was_hit(sandbox_id)
        self.forget_sandbox(sandbox_id)
        self._ended.append(sandbox_id)
        if "killed" in expected.states and reason in ("killed", None):
            return expected
        is_explained = reason == "node_lost" or (reason is None and not expected.is_recorded)
        if not ("running" in expected.states and was_hit and is_explained):
            raise Loss(
                f"sandbox {sandbox_id} was {_either(expected.states)} on a worker that "
                f"{'died' if was_hit else 'did not die'}, and is gone: {reason or 'not found'}"
            )
        return expected

    @contextmanager
    def _starting(
        self, contents: set[Contents], fallbacks: set[Contents | None]
    ) -> Iterator[list[str]]:
        deaths_before, started = len(self._deaths), list[str]()
        yield started
        for sandbox_id in started:
            self.sandboxes[sandbox_id] = SandboxModel(set(contents), set(fallbacks), deaths_before)

    @contextmanager
    def _committing(self, expected: SandboxModel) -> Iterator[None]:
        expected.fallbacks |= expected.contents
        yield
        expected.fallbacks, expected.is_recorded = set(expected.contents), True

    @contextmanager
    def _committing_volume(self, sandbox_id: str) -> Iterator[None]:
        """Expect a commit of what the sandbox has written, if it is the writer."""
        if (volume := self._written_by(sandbox_id)) is None:
            yield
            return
        views = self._views(sandbox_id)
        volume.contents |= views
        yield
        if not self._was_hit(sandbox_id):  # A kill or a commit also succeeds with no writer left.
            volume.contents = views
            self._allow_for_drain()

    def _allow_for_drain(self) -> None:
        if self._is_draining and self.volume and self.volume.writer:
            self.volume.contents |= self._views(self.volume.writer)

    def _written_by(self, sandbox_id: str) -> VolumeModel | None:
        return self.volume if self.volume and self.volume.writer == sandbox_id else None

    def _views(self, sandbox_id: str) -> set[Contents]:
        return {each[WRITTEN:] for each in self.sandboxes[sandbox_id].contents}

    def _was_hit(self, sandbox_id: str) -> bool:
        """Whether its worker may have died since it was last seen."""
        expected = self.sandboxes[sandbox_id]
        died = self._deaths[expected.deaths_before :]
        return expected.worker in died if expected.worker else bool(died)


def with_part(contents: Contents, part: int, digest: str) -> Contents:
    return (*contents[:part], digest, *contents[part + 1 :])


def check_volume(name: str, contents: Contents, possible: set[Contents]) -> None:
    if contents not in possible:
        raise Loss(f"volume {name} holds {contents}, not {_either(possible)}")


def check_fallback(sandbox_id: str, lost: SandboxModel, contents: Contents | None) -> None:
    """Check what a lost sandbox's last snapshot holds. `contents` is None if it has none."""
    if contents not in lost.fallbacks:
        raise Loss(
            f"the last snapshot of sandbox {sandbox_id} holds {contents}, "
            f"not {_either(lost.fallbacks)}"
        )


def _either(possible: set[State] | set[Contents] | set[Contents | None]) -> str:
    return " or ".join(sorted(map(str, possible)))
