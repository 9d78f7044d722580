"""`aenv pull`."""

import sys
from collections.abc import Iterator
from typing import Annotated

import typer

from aenv.cli import options
from aenv.cli.options import CpusOption, DiskOption, MemoryOption, TemplateNameOption
from aenv.cli.output import console
from aenv.cli.template.build import run_build
from aenv.client.api import Client, connect
from aenv.client.builds import Build, variable_steps
from aenv.errors import InvalidRequest

LOCAL_TRANSPORTS = ("oci:", "oci-archive:", "docker-archive:")


def pull(
    image: Annotated[
        str, typer.Argument(help="A name in a registry, oci:PATH or docker-archive:PATH.")
    ],
    name: TemplateNameOption,
    cpus: CpusOption = None,
    memory: MemoryOption = None,
    disk: DiskOption = None,
    username: Annotated[
        str | None, typer.Option(help="For the registry. The password is read from standard input.")
    ] = None,
    with_registry_auth: options.RegistryAuthOption = False,
    entrypoint: options.EntrypointOption = False,
    ready_cmd: options.ReadyOption = None,
    systemd: options.SystemdOption = False,
    env: options.EnvOption = None,
) -> None:
    """Make a template of an image."""
    from aenv.client.registry_logins import RegistryLogin, find_registry_login
    from aenv.image_names import registry_of

    is_local = image.startswith(LOCAL_TRANSPORTS)
    recipe = options.omit_none(
        steps=variable_steps("ENV", options.parse_pairs(env, "--env")),
        readyCmd=ready_cmd,
        **options.only_true(runEntrypoint=entrypoint, systemd=systemd),
    )
    if username is not None:
        if is_local:
            raise InvalidRequest("--username is for a registry, and this image is local")
        recipe["fromImageRegistry"] = RegistryLogin(username, _read_password()).to_json()
    elif with_registry_auth and not is_local and (saved := find_registry_login(registry_of(image))):
        recipe["fromImageRegistry"] = saved.to_json()
    with connect() as client:
        recipe["fromImage"] = upload_image(client, image) if is_local else image
        run_build(Build(client, name, cpuCount=cpus, memoryMB=memory, diskSizeMB=disk), recipe)


def _read_password() -> str:
    if sys.stdin.isatty():
        return str(typer.prompt("Password", hide_input=True, err=True))
    return sys.stdin.read().rstrip("\r\n")


def upload_image(client: Client, reference: str) -> str:
    """Send a local image to the node, and return the name that it has there."""
    from rich.progress import BarColumn, DownloadColumn, Progress, TransferSpeedColumn

    from aenv.cli.template.local_image import open_local

    columns = "{task.description}", BarColumn(), DownloadColumn(True), TransferSpeedColumn()
    with open_local(reference) as image, Progress(*columns, console=console(stderr=True)) as bars:

        def progress(title: str, size: int, chunks: Iterator[bytes]) -> Iterator[bytes]:
            bar = bars.add_task(f"uploading {title}", total=size)
            for chunk in chunks:
                yield chunk
                bars.advance(bar, len(chunk))

        return image.push(client.call, progress)
