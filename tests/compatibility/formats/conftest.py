import shutil
from pathlib import Path

import pytest

from aenv.storage.stores.directory import DirectoryStore
from tests.compatibility.formats.write_store import FIXTURE


@pytest.fixture
def folder(tmp_path: Path) -> Path:
    """A copy of the fixture."""
    return shutil.copytree(FIXTURE, tmp_path / "store")


@pytest.fixture
def store(folder: Path) -> DirectoryStore:
    return DirectoryStore(folder)
