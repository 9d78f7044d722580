"""`aenv history`."""

from collections.abc import Iterator
from datetime import datetime
from typing import Annotated

import typer

from aenv.cli import options, output
from aenv.cli.lookup import find_sandbox
from aenv.cli.output import Column, plural, print_folded, quoted, size
from aenv.client.api import Json, connect

_FAILURES = dict.fromkeys(("timeout", "signaled", *map(str, range(1, 256))), "red")
_OUTCOME_STYLES = {**_FAILURES, "0": "green", "running": "yellow", "unknown": "dim"}


def history(
    sandbox: options.SandboxArgument,
    limit: Annotated[
        int | None, typer.Option("--limit", "-n", metavar="N", min=1, help="Only the newest.")
    ] = None,
    with_output: Annotated[
        bool, typer.Option("--output", "-o", help="Show whole commands, and their output.")
    ] = False,
    as_json: options.JsonOption = False,
) -> None:
    """Show a sandbox's commands, written files and events, even after its end."""
    with connect() as client:
        path = f"/sandboxes/{find_sandbox(client, sandbox, or_ended=True)}/history"
        reply = client.call("GET", path, params=options.omit_none(limit=limit))
    entries = reply["entries"]
    # Whoever asks for the output wants to read it, also through a pager.
    if as_json or (output.wants_json(as_json) and not with_output):
        output.print_json(reply)
    elif with_output:
        for entry in entries:
            _show_in_full(entry)
    elif reply["enabled"]:
        output.show_list(entries, _COLUMNS, as_json=False, if_none="Nothing was recorded.")
    if not reply["enabled"]:
        output.warn("this node keeps no history: its setting `history_size` is 0.")
    elif reply["dropped"]:
        oldest = plural(reply["dropped"], "entry", "entries")
        output.warn(f"the history was cut, and lacks its oldest {oldest}.")
    elif reply["truncated"]:
        output.warn("the history has a gap: some entries were lost or not recorded.")


def _time(entry: Json) -> str:
    return f"{datetime.fromisoformat(entry['time']).astimezone():%b %d %H:%M:%S}"


def _outcome(entry: Json) -> str:
    return str(entry["exitCode"] if entry.get("outcome") == "exited" else entry.get("outcome", ""))


def _took(entry: Json) -> str:
    if (taken := entry.get("durationMs")) is None:
        return ""
    if taken < 1000:
        return f"{taken:.0f}ms"
    return f"{taken / 1000:.1f}s" if taken < 120_000 else output.duration(taken / 1000)


def _summary(entry: Json) -> str:
    """Say what happened. Only a command's begins with `$`, so none can pass for an event."""
    if entry["type"] == "command":
        return f"$ {entry['command']}"
    if entry["type"] == "file":
        text = f"{entry['action']} {quoted(entry['path'])}"
        text += f" to {quoted(entry['destination'])}" if "destination" in entry else ""
        return text + (f" ({size(entry['bytes'])})" if "bytes" in entry else "")
    text = str(entry["event"]).replace("_", " ")
    text += f", snapshot {entry['snapshotID']}" if entry.get("snapshotID") else ""
    return ": ".join(filter(None, (text, entry.get("endReason"), entry.get("detail"))))


_COLUMNS = (
    Column("TIME", _time, rank=1),
    Column("SANDBOX", lambda each: each["sandboxID"][:8], rank=4),
    Column("USER", lambda each: output.cut(each.get("user", ""), 16), rank=3),
    Column("TOOK", _took, is_number=True, rank=2),
    Column("EXIT", _outcome, _OUTCOME_STYLES, is_number=True),
    Column("WHAT", _summary),
)


def _show_in_full(entry: Json) -> None:
    """Every line from the guest is behind a mark that says what it is."""
    heading = f"{_time(entry)} {entry['sandboxID'][:8]}"
    if entry["type"] != "command":
        return print_folded(f"{heading} ", _summary(entry), style="dim")
    outcome = _outcome(entry)
    facts = f"exit {outcome}" if outcome.isdigit() else outcome
    facts += f" after {_took(entry)}" if _took(entry) else ""
    facts += f", as {quoted(entry['user'])} in {quoted(entry['cwd'])}"
    print_folded(f"{heading} ", facts, style=_OUTCOME_STYLES.get(outcome, ""))
    for line in _lines(entry["command"]):
        print_folded("    $ ", line, style="bold", again="    $ ")
    _show_cut(entry.get("omittedCommandBytes", 0))
    for stream, mark in ("stdout", "  out│ "), ("stderr", "  err│ "):
        if excerpt := entry.get(stream):
            head, tail, omitted = excerpt["head"], excerpt["tail"], excerpt["omittedBytes"]
            for line in _lines(head if omitted else head + tail):
                print_folded(mark, line, again="     │ ")
            _show_cut(omitted)
            for line in _lines(tail if omitted else ""):
                print_folded(mark, line, again="     │ ")
    return None


def _show_cut(omitted: int) -> None:
    if omitted:
        print_folded("  ... ", f"{size(omitted)} not kept", style="dim")


def _lines(text: str) -> Iterator[str]:
    if text:
        for line in text.removesuffix("\n").split("\n"):
            yield line.removesuffix("\r").expandtabs()
