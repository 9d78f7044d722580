"""Prints the commands and flags of the `aenv` that the running Python has installed."""

from importlib import import_module
from importlib.metadata import entry_points

import typer


def describe(name, command):
    yield f"command {name}"
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    for parameter in command.params:
        if parameter in arguments:
            spellings, kind = [f"#{arguments.index(parameter) + 1}"], "argument"
        else:
            spellings = [*parameter.opts, *parameter.secondary_opts]
            kind = "flag" if parameter.is_flag else "takes a value"
        for spelling in spellings:
            yield f"command {name} {spelling}: {kind}"
            if parameter.multiple or parameter.nargs == -1:
                yield f"command {name} {spelling}: repeats"
            if parameter.required:
                yield f"command {name} {spelling} is required"
    for child in list(getattr(command, "commands", ())):
        yield from describe(f"{name} {child}", command.get_command(None, child))


(script,) = entry_points(group="console_scripts", name="aenv")
print(*describe("aenv", typer.main.get_command(import_module(script.module).app)), sep="\n")
