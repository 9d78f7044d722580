"""`aenv build-docker`. It gathers Docker's programs on the host, so the build needs no network."""

import json
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from aenv.cli import options
from aenv.cli.template.build import BuildOptions, build_dockerfile
from aenv.client.api import connect
from aenv.errors import HostError, InvalidRequest

NAME = "docker"
MEMORY_MIB = 2048
SOURCE = Path(__file__).parents[2] / "template/docker"
COMMANDS = {"startCmd": "start-docker", "readyCmd": "docker version && docker compose version"}


def build_docker(
    name: options.TemplateNameOption = NAME,
    packages: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Keep Docker's programs here, and reuse them."),
    ] = None,
    download_only: Annotated[
        bool, typer.Option("--download-only", help="Only fill --packages, for a later build.")
    ] = False,
    registry_mirror: Annotated[
        list[str] | None, typer.Option(metavar="URL", help="For Docker Hub; may be repeated.")
    ] = None,
    insecure_registry: Annotated[
        list[str] | None,
        typer.Option(metavar="HOST[:PORT]", help="May use plain HTTP; may be repeated."),
    ] = None,
    cpus: options.CpusOption = None,
    memory: options.MemoryOption = None,
    disk: options.DiskOption = None,
    no_cache: options.NoCacheOption = False,
) -> None:
    """Build the template `docker`, in which Docker's daemon already runs."""
    if download_only:
        if packages is None:
            raise InvalidRequest("--download-only needs --packages DIR")
        return _provide_programs(packages)
    with connect() as client:
        client.call("GET", "/templates/aliases/base")  # Fail before the downloads, not after.
    with tempfile.TemporaryDirectory(prefix="aenv-docker-") as scratch:
        context = Path(scratch, "context")
        shutil.copytree(SOURCE, context)
        _provide_programs(packages or context / "programs")
        if packages:
            shutil.copytree(packages, context / "programs", symlinks=True)
        daemon = {
            "storage-driver": "overlay2",  # An error is better than the fallback, which copies.
            "registry-mirrors": registry_mirror or [],
            "insecure-registries": insecure_registry or [],
        }
        (context / "daemon.json").write_text(json.dumps(daemon, indent=2) + "\n")
        sizes = {"cpuCount": cpus, "memoryMB": memory or MEMORY_MIB, "diskSizeMB": disk}
        wanted = BuildOptions(sizes, COMMANDS | {"force": no_cache})
        return build_dockerfile(context / "Dockerfile", context, name, wanted)


def _provide_programs(folder: Path) -> None:
    from aenv.vm.assets.docker import fetch_docker, has_docker

    if has_docker(folder):
        return
    if folder.exists() and any(folder.iterdir()):
        raise InvalidRequest(f"{folder} holds other files than Docker's programs")
    if shutil.which("apt-get") is None:
        raise HostError(
            "Docker's programs come from Debian, and this machine has no apt-get\n"
            "Run this on the node's host, or bring --packages DIR from there."
        )
    print("Downloading Docker, Buildx and Compose from Debian", file=sys.stderr)
    fetch_docker(folder)
