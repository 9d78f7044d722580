"""The Python client, what the commands use to talk to a node, and the Dockerfile front end.

It prints nothing and uses neither typer nor rich. It may import `config`, `errors` and `home`.
The public names load at their first use, since the commands must not wait for the E2B SDK.
"""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = [
    "KILL_TREE",
    "AsyncSandbox",
    "AsyncVolume",
    "Change",
    "ChangesRefusedException",
    "Diff",
    "History",
    "HistoryEntry",
    "Output",
    "Sandbox",
    "Volume",
]

if TYPE_CHECKING:
    from aenv.client.sdk import (
        KILL_TREE,
        AsyncSandbox,
        AsyncVolume,
        Change,
        ChangesRefusedException,
        Diff,
        History,
        HistoryEntry,
        Output,
        Sandbox,
        Volume,
    )
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module("aenv.client.sdk"), name)

    def __dir__() -> list[str]:
        return [*globals(), *__all__]
