"""envd's filesystem.Filesystem service: stat, list, move, remove and watch.

As in E2B, these calls run as root. The caller decides only where home is and who owns what is made.
"""

import posixpath
import stat
from contextlib import suppress

from aenv.api.envd import messages
from aenv.api.envd.caller import Caller
from aenv.api.envd.entries import METADATA_PREFIX, describe_change, describe_entry
from aenv.api.envd.json_encoding import ListReply
from aenv.api.envd.paths import absolute, normalized
from aenv.api.envd.rpc import Json, Method, Rpc
from aenv.errors import AlreadyExists, GuestError, InvalidRequest, NotFound
from aenv.vm.guest.entries import Entry
from aenv.vm.guest.watches import Watch


async def _stat(rpc: Rpc) -> Json:
    request = await rpc.request(messages.PathRequest)
    caller = await rpc.caller()
    path = absolute(caller, request.path)
    entry = await rpc.guest.files.stat(path, METADATA_PREFIX)
    return _entry_reply(caller, await normalized(rpc.guest.files, path), entry)


async def _make_dir(rpc: Rpc) -> Json:
    request = await rpc.request(messages.PathRequest)
    caller = await rpc.caller()
    given = absolute(caller, request.path)
    is_new = await rpc.guest.files.make_directories(given, caller.user)
    path, entry = await _find_directory(rpc, given)
    if not is_new:
        raise AlreadyExists(f"directory already exists: {path}")
    rpc.machine.recorder.add_file("mkdir", path, caller.user.name)
    return _entry_reply(caller, path, entry)


async def _move(rpc: Rpc) -> Json:
    request = await rpc.request(messages.Move)
    caller = await rpc.caller()
    source, destination = absolute(caller, request.source), absolute(caller, request.destination)
    files = rpc.guest.files
    entry = await files.stat(source, METADATA_PREFIX)  # A missing source must leave no new folders.
    path = await normalized(files, destination)
    try:
        await files.rename(source, destination)
    except NotFound:
        await files.make_directories(posixpath.dirname(destination.rstrip("/")), caller.user)
        await files.rename(source, destination)
    rpc.machine.recorder.add_file("move", source, caller.user.name, destination=path)
    with suppress(NotFound):  # The path may have led through what was moved.
        entry = await files.stat(path, METADATA_PREFIX)
    return _entry_reply(caller, path, entry)


async def _remove(rpc: Rpc) -> Json:
    request = await rpc.request(messages.PathRequest)
    if not request.path:
        raise InvalidRequest("the path is empty, which would remove the whole working directory")
    caller = await rpc.caller()
    await rpc.guest.files.remove(path := absolute(caller, request.path))
    rpc.machine.recorder.add_file("remove", path, caller.user.name)
    return {}


async def _list_dir(rpc: Rpc) -> Json:
    request = await rpc.request(messages.ListDir)
    caller = await rpc.caller()
    path, _ = await _find_directory(rpc, absolute(caller, request.path))
    reply = ListReply("entries")

    def visit(name: str, entry: Entry) -> None:
        reply.append(describe_entry(posixpath.join(path, name), entry, caller.accounts))

    await rpc.guest.files.list(path, request.depth or 1, METADATA_PREFIX, visit)
    return reply.encode()


async def _watch_dir(rpc: Rpc) -> Json:
    caller, watch = await _requested_watch(rpc)
    async with rpc.guest.watches.stream(watch) as changes:
        await rpc.emit({"start": {}})
        while change := await rpc.with_keepalives(changes.next, {"keepalive": {}}):
            await rpc.emit({"filesystem": describe_change(change, caller.accounts)})
    raise GuestError("the guest ended the watch")


async def _create_watcher(rpc: Rpc) -> Json:
    _, watch = await _requested_watch(rpc)
    return {"watcherId": await rpc.guest.watches.keep(watch)}


async def _get_watcher_events(rpc: Rpc) -> Json:
    request = await rpc.request(messages.WatcherRequest)
    accounts = await rpc.guest.files.accounts()
    reply = ListReply("events")
    await rpc.guest.watches.drain(
        request.watcher_id, lambda change: reply.append(describe_change(change, accounts))
    )
    return reply.encode()


async def _remove_watcher(rpc: Rpc) -> Json:
    await rpc.guest.watches.end((await rpc.request(messages.WatcherRequest)).watcher_id)
    return {}


METHODS = {
    "/filesystem.Filesystem/Stat": Method(_stat),
    "/filesystem.Filesystem/MakeDir": Method(_make_dir),
    "/filesystem.Filesystem/Move": Method(_move),
    "/filesystem.Filesystem/Remove": Method(_remove),
    "/filesystem.Filesystem/ListDir": Method(_list_dir),
    "/filesystem.Filesystem/WatchDir": Method(_watch_dir, streaming=True),
    "/filesystem.Filesystem/CreateWatcher": Method(_create_watcher),
    "/filesystem.Filesystem/GetWatcherEvents": Method(_get_watcher_events),
    "/filesystem.Filesystem/RemoveWatcher": Method(_remove_watcher),
}


def _entry_reply(caller: Caller, path: str, entry: Entry) -> Json:
    return {"entry": describe_entry(path, entry, caller.accounts)}


async def _find_directory(rpc: Rpc, path: str) -> tuple[str, Entry]:
    """Check that a path leads to a directory, and return its normal form and its entry."""
    entry = await rpc.guest.files.stat(path, METADATA_PREFIX)
    if not entry.target_mode:
        raise NotFound(f"path '{path}' is a link that leads nowhere")
    if not stat.S_ISDIR(entry.target_mode):
        raise InvalidRequest(f"path is not a directory: {path}")
    return await normalized(rpc.guest.files, path), entry


async def _requested_watch(rpc: Rpc) -> tuple[Caller, Watch]:
    request = await rpc.request(messages.WatchDir)
    caller = await rpc.caller()
    path, _ = await _find_directory(rpc, absolute(caller, request.path))
    if not request.allow_network_mounts and await rpc.guest.watches.is_on_network(path):
        raise InvalidRequest(
            f"cannot watch path on network filesystem: {path}: set allow_network_mounts to try"
        )
    return caller, Watch(path, request.recursive, request.include_entry, METADATA_PREFIX)
