"""A build as the command line drives it: request, upload, start, follow."""

import re
import tempfile
import time
from collections.abc import Callable, Mapping
from typing import IO, NamedTuple

from rich.progress import (
    BarColumn,
    Progress,
    SpinnerColumn,
    TextColumn,
    TimeElapsedColumn,
)

from aenv.cli.output import LEVEL_STYLES, console, printable, transferring
from aenv.client.api import Client
from aenv.errors import AenvError

POLL_EVERY = 0.2

Writer = Callable[[IO[bytes]], None]

_COLOURS = re.compile(r"\x1b\[[0-9;]*[mK]")
_STEP_TITLE = re.compile(r"\[(\d+)/(\d+)\] ")
_DOWNLOAD = re.compile(r"(layer \d+/\d+): (\d+\.\d) of (\d+\.\d) MiB")


class Build(NamedTuple):
    name: str
    template_id: str
    id: str

    @property
    def path(self) -> str:
        return f"/templates/{self.template_id}/builds/{self.id}"


def request_build(client: Client, name: str, **sizes: int | None) -> Build:
    """`sizes` are fields of `POST /v3/templates`, such as cpuCount, memoryMB and diskSizeMB."""
    reply = client.call("POST", "/v3/templates", json={"name": name, **sizes})
    return Build(name, reply["templateID"], reply["buildID"])


def upload(client: Client, build: Build, digest: str, write: Writer, title: str) -> None:
    """Have an archive written and send it, unless the store has what goes by that digest."""
    link = client.call("GET", f"/templates/{build.template_id}/files/{digest}")
    if link["present"]:
        return
    with tempfile.TemporaryFile() as file:
        write(file)
        size = file.tell()
        file.seek(0)
        with transferring(title, lambda: size) as count:
            chunks = count(iter(lambda: file.read(1 << 20), b""))
            client.request(
                "PUT", link["url"], content=chunks, headers={"Content-Length": str(size)}
            )


def start_build(client: Client, build: Build, recipe: Mapping[str, object]) -> None:
    """`recipe` is the body that the SDKs send: fromImage, steps, startCmd and so on."""
    client.call("POST", f"/v2{build.path}", json=recipe)


def follow_build(client: Client, build: Build) -> None:
    """Show its log until it ends. Raises with the reason if it fails."""
    screen = console(stderr=True)
    description = TextColumn("{task.description}", markup=False)
    columns = SpinnerColumn(), description, BarColumn(), TimeElapsedColumn()
    with Progress(*columns, console=screen, transient=True, disable=not screen.is_terminal) as bar:
        task, seen = bar.add_task(build.name, total=None), 0
        download = bar.add_task("", visible=False)
        while True:
            reply = client.call("GET", f"{build.path}/status", params={"logsOffset": seen})
            seen += len(reply["logEntries"])
            for entry in reply["logEntries"]:
                if screen.is_terminal and (read := _DOWNLOAD.fullmatch(entry["message"])):
                    done, total = float(read[2]), float(read[3])
                    bar.update(
                        download, completed=done, total=total, description=read[0], visible=True
                    )
                    continue
                bar.update(download, visible=False)
                if entry["level"] != "error":  # The reason says the same.
                    line = printable(_COLOURS.sub("", entry["message"]).expandtabs())
                    screen.print(line, style=LEVEL_STYLES.get(entry["level"]), soft_wrap=True)
                if (title := _STEP_TITLE.match(entry["message"])) and title[1] == entry.get("step"):
                    bar.update(task, completed=int(title[1]), total=int(title[2]) + 1)
            if reply["logEntries"]:
                continue
            if reply["status"] == "error":
                raise AenvError(f"the build failed: {reply['reason']['message']}")
            if reply["status"] == "ready":
                return
            time.sleep(POLL_EVERY)
