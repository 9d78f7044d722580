"""What a command's arguments and environment may hold. No I/O."""

from collections.abc import Iterable, Mapping, Sequence

from aenv.errors import InvalidRequest
from aenv.vm.guest.text import to_guest

MAX_STRING_SIZE = (128 << 10) - 1  # The kernel's MAX_ARG_STRLEN, less the NUL.
MAX_EXEC_SIZE = 2 << 20  # ARG_MAX, with the stack limit of 8 MiB that commands have.
# The rest is for a command's arguments, and the variables that aenv and the shell add.
MAX_ENVIRONMENT_SIZE = MAX_EXEC_SIZE - (64 << 10)

KILL_TREE_VARIABLE = "AENV_KILL_TREE"

_OVERHEAD = 1 + 8  # The kernel counts each string's NUL and pointer.


def check_environment(env: Mapping[str, str]) -> None:
    """Refuse variables with which a sandbox could run no command."""
    asks_for_tree(env)
    if _size_of_variables(env) > MAX_ENVIRONMENT_SIZE:
        raise InvalidRequest(
            "the environment variables, with those of the template or snapshot, are over their"
            f" limit of {MAX_ENVIRONMENT_SIZE} bytes"
        )


def asks_for_tree(env: Mapping[str, str]) -> bool:
    """Read the variable that stands for `killTree`, which the SDKs cannot send."""
    if (value := env.get(KILL_TREE_VARIABLE, "")) not in ("", "0", "1"):
        raise InvalidRequest(f"the variable {KILL_TREE_VARIABLE} must be 1 or 0")
    return value == "1"


def check_command(argv: Sequence[str], env: Mapping[str, str]) -> None:
    """Refuse what the kernel would, since its exit code would pass for the command's own."""
    # The kernel also keeps the program's path.
    arguments = _size_of(("an argument of the command", word) for word in (*argv[:1], *argv))
    if arguments + _size_of_variables(env) > MAX_EXEC_SIZE:
        raise InvalidRequest(
            f"the command and its environment are over their limit of {MAX_EXEC_SIZE} bytes"
        )


def _size_of_variables(env: Mapping[str, str]) -> int:
    for name in env:
        if not name or "=" in name:
            raise InvalidRequest(f"{name[:100]!r} cannot name an environment variable")
    return _size_of((f"variable {name[:100]}", f"{name}={value}") for name, value in env.items())


def _size_of(strings: Iterable[tuple[str, str]]) -> int:
    total = 0
    for subject, text in strings:
        if (size := len(to_guest(text))) > MAX_STRING_SIZE:
            raise InvalidRequest(
                f"{subject} takes {size} bytes, over Linux's limit of {MAX_STRING_SIZE}:"
                " put it in a file"
            )
        total += size + _OVERHEAD
    return total
