import threading
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import pytest

from aenv.errors import HostError
from aenv.vm.assets.layout import Layout
from aenv.vm.assets.prepare import building, exclusive
from aenv.vm.assets.shell import Shell


class FakeProgress:
    def __init__(self) -> None:
        self.stepped = threading.Event()

    def step(self, title: str) -> AbstractContextManager[None]:
        self.stepped.set()
        return nullcontext()

    def detail(self, line: str) -> None:
        pass

    def warn(self, message: str) -> None:
        pytest.fail(message)


def test_a_part_appears_only_when_it_is_whole(tmp_path: Path) -> None:
    where = Layout(tmp_path)
    with exclusive(where, FakeProgress()), building(where, where.base) as draft:
        (draft / "file").touch()
        assert not where.base.exists()
    assert (where.base / "file").exists()


def test_an_interrupted_setup_leaves_nothing(tmp_path: Path) -> None:
    where = Layout(tmp_path)
    with (
        pytest.raises(KeyboardInterrupt),
        exclusive(where, FakeProgress()),
        building(where, where.base) as draft,
    ):
        (draft / "half").touch()
        raise KeyboardInterrupt
    assert list(tmp_path.iterdir()) == [where.lock]


def test_what_a_killed_setup_left_is_cleared(tmp_path: Path) -> None:
    where = Layout(tmp_path)
    (where.scratch / where.base.name / "half").mkdir(parents=True)
    with exclusive(where, FakeProgress()), building(where, where.base) as draft:
        assert not list(draft.iterdir())


def test_a_second_setup_says_that_it_waits_for_the_first(tmp_path: Path) -> None:
    where, progress, entered = Layout(tmp_path), FakeProgress(), threading.Event()

    def second_setup() -> None:
        with exclusive(where, progress):
            entered.set()

    second = threading.Thread(target=second_setup)
    with exclusive(where, FakeProgress()):
        second.start()
        assert progress.stepped.wait(10)
        assert not entered.is_set()
    second.join()
    assert entered.is_set()


def test_a_failed_program_is_quoted() -> None:
    with pytest.raises(HostError, match=r"(?s)sh failed with status 3.*no room.*`aenv setup`"):
        Shell(print).run("sh", "-c", "echo no room >&2; exit 3")
