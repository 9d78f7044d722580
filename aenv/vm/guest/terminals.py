"""Sets up a command on a terminal as sshd would, whichever agent the guest has."""

import shlex
from dataclasses import replace

from aenv.vm.guest.accounts import ROOT
from aenv.vm.guest.processes import (
    Command,
    Output,
    Processes,
    TerminalSize,
    find_programs,
    without_login_shell,
)

DEFAULT_ENV = {"TERM": "xterm-256color", "LANG": "C.UTF-8"}

_TOOLS = "/.aenv/bin"
_MAX_MODES_SIZE = 4096
_SHOW_MODES = Command([f"{_TOOLS}/stty", "-a"], ROOT, terminal=TerminalSize(80, 24))


class Terminals:
    def __init__(self, processes: Processes) -> None:
        self._processes = processes
        self._lacks_utf8: bool | None = None

    async def prepare(self, command: Command) -> Command:
        command = replace(command, env={**DEFAULT_ENV, "SHELL": command.user.shell, **command.env})
        if self._lacks_utf8 is None:
            self._lacks_utf8 = b"-iutf8" in await self._modes()
        return after_stty(without_login_shell(command)) if self._lacks_utf8 else command

    async def _modes(self) -> bytes:
        shown = b""
        async with self._processes.start(_SHOW_MODES) as stty:
            while len(shown) < _MAX_MODES_SIZE:
                if not isinstance(event := await stty.next_event(), Output):
                    break
                shown += event.data
        return shown


def after_stty(command: Command) -> Command:
    """Set IUTF8 before a command starts. The agent of the first release leaves it off."""
    programs = shlex.join(find_programs(command))
    # This shell would drop the prompts from the environment.
    prompts = [f"{name}={command.env[name]}" for name in ("PS1", "PS2") if name in command.env]
    export = f"export {shlex.join(prompts)}" if prompts else ""
    script = f"""
        {_TOOLS}/stty iutf8; {export}
        for each in {programs}; do [[ -f $each && -x $each ]] && exec -a "$0" "$each" "$@"; done
        exec "$0" "$@"
    """
    # With -p it reads no start-up file, and takes no options from the environment.
    return replace(command, argv=[f"{_TOOLS}/bash", "-pc", script, *command.argv])
