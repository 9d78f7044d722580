"""`aenv export`."""

import base64
import json
import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from aenv.cli import options
from aenv.cli.lookup import find_snapshot
from aenv.cli.output import spinner, transfer_bar
from aenv.cli.sandbox.signals import exit_on_signal
from aenv.client.api import connect
from aenv.client.exports import export_layout
from aenv.errors import HostError, InvalidRequest

LAYOUT = "oci:"
DEFAULT_TAG = "latest"

_TAG = re.compile(r"\w[\w.-]{0,127}", re.ASCII)


def export(
    snapshot: Annotated[str, options.snapshot_argument(help="A snapshot or a template.")],
    target: Annotated[str, typer.Argument(help="A name in a registry, or oci:FOLDER[:TAG].")],
    insecure: Annotated[
        bool, typer.Option("--insecure", help="Allow plain HTTP, and any certificate.")
    ] = False,
) -> None:
    """Write a snapshot's disk as an OCI image, and print its digest."""
    if target.startswith((".", "/", "~")):
        raise InvalidRequest(f"{target} is no image's name\nFor a folder, write {LAYOUT}{target}.")
    with exit_on_signal():
        if target.startswith(LAYOUT):
            path, _, tag = target.removeprefix(LAYOUT).partition(":")
            if not (path and _TAG.fullmatch(tag or DEFAULT_TAG)):
                raise InvalidRequest(f"{target} should read {LAYOUT}FOLDER[:TAG]")
            print(_write(snapshot, Path(path).expanduser(), tag or DEFAULT_TAG))
        else:
            print(_push(snapshot, target.removeprefix("docker://"), insecure=insecure))


def _write(snapshot: str, folder: Path, tag: str) -> str:
    try:
        with connect() as client, transfer_bar(snapshot, lambda: None) as count:
            return export_layout(client, find_snapshot(client, snapshot), folder, tag, count)
    except OSError as error:
        raise HostError(f"cannot write {error.filename or folder}: {error.strerror}") from None


def _push(snapshot: str, image: str, *, insecure: bool) -> str:
    from aenv.client.registry_logins import find_registry_login
    from aenv.image_names import is_loopback, registry_of

    if shutil.which("skopeo") is None:
        raise HostError(f"a push needs the program skopeo; install it, or export to {LAYOUT}FOLDER")
    registry = registry_of(image)
    verify = not (insecure or is_loopback(registry))
    with tempfile.TemporaryDirectory(prefix="aenv-export-") as scratch:
        layout, auth_file, digest = (Path(scratch, x) for x in ("image", "auth.json", "digest"))
        command = ["skopeo", "copy", f"--dest-tls-verify={verify}", f"--digestfile={digest}"]
        if login := find_registry_login(registry):  # skopeo alone would miss a `credsStore`.
            secret = base64.b64encode(":".join(login).encode()).decode()
            auth_file.write_text(json.dumps({"auths": {registry: {"auth": secret}}}))
            command.append(f"--dest-authfile={auth_file}")
        _write(snapshot, layout, DEFAULT_TAG)
        with spinner(f"Pushing {image}"):
            command += [f"{LAYOUT}{layout}:{DEFAULT_TAG}", f"docker://{image}"]
            done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise HostError(f"skopeo cannot push {image}: {done.stderr.strip()[-1000:]}")
        return digest.read_text()
