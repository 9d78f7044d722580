"""envd's process.Process service: commands, their input and output, and signals."""

import base64
import contextlib
import math
import signal
from collections.abc import Mapping

import trio

from aenv.api.envd import messages
from aenv.api.envd.caller import Caller
from aenv.api.envd.json_encoding import ListReply, to_json
from aenv.api.envd.messages import Label, Selector
from aenv.api.envd.rpc import Json, Method, Rpc
from aenv.errors import InvalidRequest, NotFound
from aenv.vm.guest.accounts import User
from aenv.vm.guest.exec_limits import asks_for_tree
from aenv.vm.guest.processes import (
    Channel,
    Command,
    Exit,
    FilesChanged,
    Follower,
    Output,
    TerminalSize,
)

_CHANNELS = {Channel.STDOUT: b"stdout", Channel.STDERR: b"stderr", Channel.TERMINAL: b"pty"}
_KEEPALIVE = to_json({"event": {"keepalive": {}}})


async def _start(rpc: Rpc) -> Json:
    request = await rpc.request(messages.Start)
    if not request.pty and (likely := Caller.guess(rpc.machine, rpc.username)):
        with contextlib.suppress(FilesChanged):
            return await _start_as(rpc, request, likely.user, likely.accounts.files)
    return await _start_as(rpc, request, (await rpc.caller()).user, None)


async def _start_as(
    rpc: Rpc, request: messages.Start, user: User, if_unchanged: Mapping[str, bytes] | None
) -> Json:
    config = request.process
    time_left = rpc.deadline - trio.current_time()
    env = {**rpc.machine.env, **config.envs}
    command = Command(
        argv=[config.cmd, *config.args],
        user=user,
        env=env,
        cwd=config.cwd or rpc.machine.settings.workdir,
        stdin=request.stdin,
        terminal=_terminal_size(request.pty) if request.pty else None,
        timeout_ms=0 if math.isinf(time_left) else max(1, math.ceil(time_left * 1000)),
        label=to_json(Label(config=config, tag=request.tag).model_dump(exclude_none=True)),
        kill_tree=request.kill_tree or asks_for_tree(env),
    )
    if command.terminal:
        command = await rpc.guest.terminals.prepare(command)
    async with rpc.guest.trees.start(command, if_unchanged=if_unchanged) as process:
        rpc.machine.recorder.add_command(process.pid, command, config.envs, rpc.deadline)
        return await _relay(rpc, process)


async def _connect(rpc: Rpc) -> Json:
    request = await rpc.request(messages.Selecting)
    async with rpc.guest.processes.follow(await _resolve_pid(rpc, request.process)) as process:
        return await _relay(rpc, process)


async def _list(rpc: Rpc) -> Json:
    await rpc.request(messages.Message)
    reply = ListReply("processes")
    for pid, label in (await _labels(rpc)).items():
        reply.append({"pid": pid, **label.model_dump(exclude_none=True)})
    return reply.encode()


async def _send_input(rpc: Rpc) -> Json:
    request = await rpc.request(messages.SendInput)
    await _write_input(rpc, await _resolve_pid(rpc, request.process), request.input)
    return {}


async def _stream_input(rpc: Rpc) -> Json:
    pid = None
    while request := await rpc.next_request(messages.StreamInput):
        if request.start:
            pid = await _resolve_pid(rpc, request.start.process)
            if pid not in await rpc.guest.processes.labels():
                raise NotFound(f"process with pid {pid} not found")
        elif request.data:
            if pid is None:
                raise InvalidRequest("input came before the start event")
            await _write_input(rpc, pid, request.data.input)
    return {}


async def _send_signal(rpc: Rpc) -> Json:
    request = await rpc.request(messages.SendSignal)
    number = signal.SIGKILL if request.signal in ("SIGNAL_SIGKILL", 9) else signal.SIGTERM
    pid = await _resolve_pid(rpc, request.process)
    await rpc.guest.trees.signal(pid, number, tree=request.tree)
    return {}


async def _close_stdin(rpc: Rpc) -> Json:
    request = await rpc.request(messages.Selecting)
    await rpc.guest.processes.close_stdin(await _resolve_pid(rpc, request.process))
    return {}


async def _update(rpc: Rpc) -> Json:
    request = await rpc.request(messages.Update)
    pid = await _resolve_pid(rpc, request.process)
    if request.pty:
        await rpc.guest.processes.resize(pid, _terminal_size(request.pty))
    return {}


METHODS = {
    "/process.Process/Start": Method(_start, streaming=True),
    "/process.Process/Connect": Method(_connect, streaming=True),
    "/process.Process/List": Method(_list),
    "/process.Process/SendInput": Method(_send_input),
    "/process.Process/StreamInput": Method(_stream_input, streaming=True),
    "/process.Process/SendSignal": Method(_send_signal),
    "/process.Process/CloseStdin": Method(_close_stdin),
    "/process.Process/Update": Method(_update),
}


async def _relay(rpc: Rpc, process: Follower) -> Json:
    with rpc.machine.recorder.reading(process.pid) as record:
        await rpc.emit({"event": {"start": {"pid": process.pid}}})
        while True:
            record(event := await rpc.with_keepalives(process.next_event, _KEEPALIVE))
            if not isinstance(event, Output):
                break
            # Base64 needs no escaping, so the bulk of a stream need not pass through the encoder.
            payload = _CHANNELS[event.channel], base64.b64encode(event.data)
            await rpc.emit(b'{"event":{"data":{"%b":"%b"}}}' % payload)
    return {"event": {"end": _describe_exit(event)}}


def _describe_exit(end: Exit) -> dict[str, object]:
    """Format an exit in the words of Go's os.ProcessState, which users of E2B match on."""
    if end.code >= 0:
        status = f"exit status {end.code}"
    else:
        name = signal.strsignal(-end.code) if -end.code < signal.NSIG else None
        status = f"signal: {(name or str(-end.code)).lower()}"
        status += " (core dumped)" if end.core_dumped else ""
    error = {"error": status} if end.code else {}
    return {"exitCode": max(end.code, -1), "exited": end.code >= 0, "status": status, **error}


def _terminal_size(pty: messages.Pty) -> TerminalSize:
    return TerminalSize(pty.size.cols, pty.size.rows)


async def _write_input(rpc: Rpc, pid: int, given: messages.Input) -> None:
    data = given.stdin if given.pty is None else given.pty
    if data is None:
        raise InvalidRequest("the input has neither stdin nor pty")
    await rpc.guest.processes.write(pid, data, terminal=given.pty is not None)


async def _labels(rpc: Rpc) -> dict[int, Label]:
    labels = {}
    for pid, label in (await rpc.guest.processes.labels()).items():
        # The node's own commands have no label, and are not the user's to see.
        with contextlib.suppress(InvalidRequest):
            labels[pid] = messages.parse(Label, label)
        await trio.lowlevel.checkpoint()
    return labels


async def _resolve_pid(rpc: Rpc, selector: Selector) -> int:
    if selector.pid is not None:
        return selector.pid
    if selector.tag is None:
        raise InvalidRequest("the process is named by neither pid nor tag")
    for pid, label in (await _labels(rpc)).items():
        if label.tag == selector.tag:
            return pid
    raise NotFound(f"process with tag {selector.tag} not found")
