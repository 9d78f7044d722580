"""`aenv doctor`, and the display of its findings."""

import shutil
import signal
import textwrap
from collections.abc import Iterator
from contextlib import closing
from typing import TYPE_CHECKING

import typer

from aenv.cli.options import (
    ClusterOption,
    ConfigOption,
    HomeOption,
    JsonOption,
    ListenOption,
    StoreOption,
)
from aenv.cli.output import print_json, printable, wants_json
from aenv.config import load_config

if TYPE_CHECKING:
    from aenv.cli.doctor.findings import Finding

_COLOURS = {"ok": "green", "warning": "yellow", "failed": "red", "skipped": None}
_MARGIN = " " * 21


def doctor(
    home: HomeOption = None,
    listen: ListenOption = None,
    store: StoreOption = None,
    cluster: ClusterOption = None,
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Check that this host can run a node, and say how to fix what fails.

    It boots a real guest, and is safe beside a running node. Exits with 1 if a check fails.
    """
    from aenv.cli.doctor.checks import run_checks

    settings = load_config(config, home=home, listen=listen, store=store, cluster=cluster)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that it cleans up then too.
    with closing(run_checks(settings)) as results:
        if wants_json(as_json):
            findings = list(results)
            print_json([finding._asdict() for finding in findings])
        else:
            findings = print_findings(results)
    raise typer.Exit(1 if any(finding.status == "failed" for finding in findings) else 0)


def print_findings(results: "Iterator[Finding]") -> "list[Finding]":
    """Print each finding as it comes, since some take seconds, and return them all."""
    findings = []
    for finding in results:
        status = typer.style(f"{finding.status:9}", fg=_COLOURS[finding.status])
        typer.echo(f"{status}{finding.check:12}{_wrap(finding.message)}")
        findings.append(finding)
    failed = [finding.check for finding in findings if finding.status == "failed"]
    print(f"\nTo fix: {', '.join(failed)}." if failed else "\nThis host can run a node.")
    return findings


def _wrap(message: str) -> str:
    """Wrap prose. An indented line is a command, and stays whole so that it can be copied."""
    width = max(shutil.get_terminal_size().columns - len(_MARGIN), 30)
    wrapper = textwrap.TextWrapper(width, break_long_words=False, break_on_hyphens=False)
    lines = []
    for line in map(printable, message.expandtabs().splitlines()):
        lines += [line] if line.startswith(" ") else wrapper.wrap(line)
    return f"\n{_MARGIN}".join(lines)
