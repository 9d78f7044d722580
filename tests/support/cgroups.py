"""A memory cgroup to start a node in."""

import os
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.harness import eventually


@contextmanager
def limited_cgroup(size):
    """Yields a wrapper for a command, which joins the group."""
    groups = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().split())
    if "memory" in groups:
        parent, limit = Path(f"/sys/fs/cgroup/memory{groups['memory']}"), "memory.limit_in_bytes"
    else:  # Under v2, a group with processes in it can have no limited children.
        parent, limit = Path("/sys/fs/cgroup"), "memory.max"
    folder = parent / f"aenv-test-{os.getpid()}"
    try:
        folder.mkdir()
        (folder / limit).write_text(f"{size}")
    except OSError as error:
        pytest.skip(f"no memory cgroup can be made here: {error}")
    # Under v2, a group that an earlier node has divided takes no process until that is undone.
    undo = "" if "memory" in groups else 'echo -cpu -memory -pids > "$0/cgroup.subtree_control" &&'
    yield ["sh", "-c", f'{undo} echo $$ > "$0/cgroup.procs" && exec "$@"', folder]
    eventually(lambda: not any(x.read_text() for x in folder.rglob("cgroup.procs")))
    for each in sorted((x.parent for x in folder.rglob("cgroup.procs")), reverse=True):
        each.rmdir()
