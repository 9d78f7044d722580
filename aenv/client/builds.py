"""A template build on a node: create it, upload its files, start it and follow its log."""

import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import IO, Literal

from aenv.client.api import CONNECT_TIMEOUT, Client, Json
from aenv.errors import AenvError

POLL_INTERVAL = 0.2

# Passes chunks on unchanged, and counts them for a progress bar.
ByteCounter = Callable[[Iterator[bytes]], Iterator[bytes]]
Progress = Callable[[Callable[[], int]], AbstractContextManager[ByteCounter]]


class Build:
    def __init__(self, client: Client, name: str, **sizes: int | None) -> None:
        """Create it on the node. `sizes` are fields of `POST /v3/templates`, such as memoryMB."""
        reply = client.call("POST", "/v3/templates", json={"name": name, **sizes})
        self.name = name
        self._client = client
        self._template_path = f"/templates/{reply['templateID']}"
        self._path = f"{self._template_path}/builds/{reply['buildID']}"

    def upload(
        self,
        digest: str,
        write: Callable[[IO[bytes]], None],
        progress: Progress = lambda measure: nullcontext(lambda chunks: chunks),
    ) -> None:
        """Upload the archive that `write` makes, unless the store has one with that digest."""
        link = self._client.call("GET", f"{self._template_path}/files/{digest}")
        if link["present"]:
            return
        with tempfile.TemporaryFile() as file:
            write(file)
            size = file.tell()
            file.seek(0)
            with progress(lambda: size) as count:
                chunks = count(iter(lambda: file.read(1 << 20), b""))
                headers = {"Content-Length": str(size)}
                self._client.request("PUT", link["url"], content=chunks, headers=headers)

    def start(self, recipe: Mapping[str, object]) -> None:
        """Start it with the body that the SDKs send: fromImage, steps, startCmd and so on."""
        self._client.call("POST", f"/v2{self._path}", json=recipe)

    @contextmanager
    def cancelled_on_error(self) -> Iterator[None]:
        """Cancel the build if the body fails or is interrupted, so that nothing runs on unseen."""
        try:
            yield
        except BaseException:
            with suppress(AenvError):
                self._client.call("DELETE", self._path, timeout=CONNECT_TIMEOUT)
            raise

    def follow(self, wait: Callable[[float], object] = time.sleep) -> Iterator[Json]:
        """Yield its log entries until it ends. If it fails, raise with the reason."""
        seen = 0
        while True:
            reply = self._client.call("GET", f"{self._path}/status", params={"logsOffset": seen})
            if reply["logEntries"]:
                seen += len(reply["logEntries"])
                yield from reply["logEntries"]
            elif reply["status"] == "error":
                raise AenvError(f"the build failed: {reply['reason']['message']}")
            elif reply["status"] == "ready":
                return
            else:
                wait(POLL_INTERVAL)


def variable_steps(kind: Literal["ARG", "ENV"], values: Mapping[str, str]) -> list[Json]:
    """Make the steps, one or none, that set variables to exactly these values."""
    # A backslash keeps the node from expanding a variable.
    words = [word for name, value in values.items() for word in (name, value.replace("$", "\\$"))]
    return [{"type": kind, "args": words}] if words else []
