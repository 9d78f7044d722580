"""envd's filesystem.Filesystem service: stat, list, move, remove and watch.

As in E2B, these calls run as root. The caller decides only where home is and who owns what is made.
"""

import posixpath
import stat

from aenv.api.envd import messages
from aenv.api.envd.caller import Caller
from aenv.api.envd.entries import METADATA_PREFIX, describe_change, describe_entry
from aenv.api.envd.json_encoding import ListReply
from aenv.api.envd.rpc import Json, Method, Rpc
from aenv.errors import AlreadyExists, GuestError, InvalidRequest, NotFound
from aenv.vm.guest.entries import Entry
from aenv.vm.guest.watches import Watch


async def _stat(rpc: Rpc) -> Json:
    request = await rpc.request(messages.PathRequest)
    caller = await rpc.caller()
    return await _entry_reply(rpc, caller, caller.resolve(request.path))


async def _make_dir(rpc: Rpc) -> Json:
    request = await rpc.request(messages.PathRequest)
    caller = await rpc.caller()
    path = caller.resolve(request.path)
    if not await rpc.guest.files.make_directories(path, caller.user):
        await _check_directory(rpc, path)
        raise AlreadyExists(f"directory already exists: {path}")
    return await _entry_reply(rpc, caller, path)


async def _move(rpc: Rpc) -> Json:
    request = await rpc.request(messages.Move)
    caller = await rpc.caller()
    source, destination = caller.resolve(request.source), caller.resolve(request.destination)
    files = rpc.guest.files
    try:
        await files.rename(source, destination)
    except NotFound:
        await files.stat(source, METADATA_PREFIX)  # a missing source must leave no new folders
        await files.make_directories(posixpath.dirname(destination), caller.user)
        await files.rename(source, destination)
    return await _entry_reply(rpc, caller, destination)


async def _remove(rpc: Rpc) -> Json:
    request = await rpc.request(messages.PathRequest)
    if not request.path:
        raise InvalidRequest("the path is empty, which would remove the whole working directory")
    await rpc.guest.files.remove((await rpc.caller()).resolve(request.path))
    return {}


async def _list_dir(rpc: Rpc) -> Json:
    request = await rpc.request(messages.ListDir)
    caller = await rpc.caller()
    path = caller.resolve(request.path)
    reply = ListReply("entries")

    def visit(name: str, entry: Entry) -> None:
        reply.append(describe_entry(posixpath.join(path, name), entry, caller.accounts))

    await _check_directory(rpc, path)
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


async def _entry_reply(rpc: Rpc, caller: Caller, path: str) -> Json:
    entry = await rpc.guest.files.stat(path, METADATA_PREFIX)
    return {"entry": describe_entry(path, entry, caller.accounts)}


async def _check_directory(rpc: Rpc, path: str) -> None:
    mode = (await rpc.guest.files.stat(path, METADATA_PREFIX)).target_mode
    if not mode:
        raise NotFound(f"path '{path}' is a link that leads nowhere")
    if not stat.S_ISDIR(mode):
        raise InvalidRequest(f"path is not a directory: {path}")


async def _requested_watch(rpc: Rpc) -> tuple[Caller, Watch]:
    request = await rpc.request(messages.WatchDir)
    caller = await rpc.caller()
    path = caller.resolve(request.path)
    await _check_directory(rpc, path)
    if not request.allow_network_mounts and await rpc.guest.watches.is_on_network(path):
        raise InvalidRequest(
            f"cannot watch path on network filesystem: {path}: set allow_network_mounts to try"
        )
    return caller, Watch(path, request.recursive, request.include_entry, METADATA_PREFIX)
