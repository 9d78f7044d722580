"""The help of every command."""

import re

import pytest
import typer

from aenv.cli import app
from tests.cli.helpers import aenv


def command_paths(command, *path):
    yield " ".join(path)
    for name in list(getattr(command, "commands", ())):
        yield from command_paths(command.get_command(None, name), *path, name)


PATHS = list(command_paths(typer.main.get_command(app)))


def help_of(*words):
    return " ".join(re.sub(r"\x1b\[.*?m", "", aenv(*words, "--help")).split())


@pytest.mark.parametrize("path", PATHS)
def test_no_flag_is_shown_with_a_type(path):
    shown = help_of(*path.split())
    assert "--help" in shown and "<bool>" not in shown


def test_subcommands_are_covered_and_options_still_show_their_values():
    assert {"", "ls", "snapshot create", "template ls"} <= set(PATHS)
    assert "--metadata -m KEY=VALUE" in help_of("ls")
