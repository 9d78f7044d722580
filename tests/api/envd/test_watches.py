import asyncio
from collections.abc import Callable

import pytest
from e2b import AsyncSandbox, FilesystemEvent, Sandbox, SandboxException, WatchHandle

from tests.support.harness import eventually

pytestmark = pytest.mark.vm

Shell = Callable[..., str]


def summary(event: FilesystemEvent) -> str:
    return f"{event.type.value} {event.name}"


def new_events(handle: WatchHandle) -> list[str]:
    return [summary(event) for event in handle.get_new_events()]


def test_each_kind_of_change(shared: Sandbox, folder: str) -> None:
    handle = shared.files.watch_dir(folder)
    assert new_events(handle) == []
    shared.files.write(f"{folder}/é f", "text")
    assert new_events(handle) == ["create é f", "chmod é f", "write é f"]
    shared.files.rename(f"{folder}/é f", f"{folder}/g")
    assert new_events(handle) == ["rename é f", "create g"]
    shared.files.write(f"{folder}/sub/unseen", "text")
    assert new_events(handle) == ["create sub", "chmod sub"]
    shared.files.remove(folder)
    assert sorted(new_events(handle)) == ["remove .", "remove g", "remove sub"]
    handle.stop()
    with pytest.raises(SandboxException, match="not found"):
        handle.stop()


def test_a_recursive_watch_follows_the_tree(shared: Sandbox, folder: str, sh: Shell) -> None:
    sh(f"mkdir -p {folder}/watched/old/deep")
    handle = shared.files.watch_dir(f"{folder}/watched", recursive=True)

    def after(command: str) -> set[str]:
        sh(f"cd {folder}/watched; {command}")
        return set(new_events(handle))

    assert after("echo > old/deep/f") == {"create old/deep/f", "write old/deep/f"}
    assert after("mkdir -p a/b/c; : > a/b/c/f") >= {"create a/b/c", "create a/b/c/f"}
    assert after("mv a z") == {"rename a", "create z"}
    assert after("chmod 700 z/b; rm z/b/c/f") == {"chmod z/b", "remove z/b/c/f"}
    assert after("mv z ..") == {"rename z"}
    assert after("touch ../z/b/elsewhere") == set()
    handle.stop()


def test_entries_come_with_changes(shared: Sandbox, folder: str) -> None:
    handle = shared.files.watch_dir(folder, include_entry=True)
    shared.files.write(f"{folder}/f", "text")
    entry = handle.get_new_events()[-1].entry
    assert entry is not None
    assert (entry.path, entry.size, entry.owner) == (f"{folder}/f", 4, "user")
    shared.files.remove(f"{folder}/f")
    assert [event.entry for event in handle.get_new_events()] == [None]
    handle.stop()


def test_a_streamed_watch(shared: Sandbox, folder: str, sh: Shell) -> None:
    async def main() -> None:
        files = (await AsyncSandbox.connect(shared.sandbox_id)).files
        events: asyncio.Queue[FilesystemEvent] = asyncio.Queue()
        await files.make_dir(f"{folder}/sub")
        handle = await files.watch_dir(folder, events.put_nowait, recursive=True, timeout=0)
        await files.write(f"{folder}/sub/f", "text")
        seen = [summary(await asyncio.wait_for(events.get(), 60)) for _ in range(3)]
        assert seen == ["create sub/f", "chmod sub/f", "write sub/f"]
        await handle.stop()
        with pytest.raises(SandboxException):
            await files.watch_dir(f"{folder}/missing", events.put_nowait)

    asyncio.run(main())
    eventually(lambda: "inotify" not in sh("ls -l /proc/1/fd 2>&1; true", user="root"))
