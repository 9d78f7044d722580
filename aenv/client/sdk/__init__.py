"""Subclasses of the E2B SDK's sandboxes and volumes, with what aenv adds.

What takes one request is described in `calls`, and either class sends it. A fork, a group and a
judge take many, and are written once, as blocking code that either class runs in a thread.
"""

from aenv.client.sdk.async_sandbox import AsyncSandbox
from aenv.client.sdk.calls import KILL_TREE
from aenv.client.sdk.change_filter import ChangesRefusedException
from aenv.client.sdk.results import Change, Diff, History, HistoryEntry, Output
from aenv.client.sdk.sandbox import Sandbox
from aenv.client.sdk.volumes import AsyncVolume, Volume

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
