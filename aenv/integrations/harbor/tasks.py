"""What decides the state in which a task's trials begin. Equal tasks share one set-up."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from aenv.client.api import Json
from aenv.client.dockerfile.context import Selection
from aenv.integrations.harbor.sandboxes import Egress

MAIN_SERVICE = "main"
# What Harbor gives the main container as its command, after the image's ENTRYPOINT.
KEEP_ALIVE = ("sh", "-c", "sleep infinity")


class HealthCheck(NamedTuple):
    command: str
    timeout: float
    patience: float  # The seconds for which it may fail.


@dataclass(frozen=True)
class Task:
    name: str
    folder: Path  # Its `environment`.
    content_hash: str = ""
    image: str | None = None  # In place of the Dockerfile.
    compose_files: tuple[Path, ...] = ()
    cpus: int | None = None
    memory_mb: int = 2048
    disk_mb: int | None = None
    workdir: str | None = None
    env: tuple[tuple[str, str], ...] = field(default=(), repr=False)
    compose_env: tuple[tuple[str, str], ...] = field(default=(), repr=False)
    log_folders: tuple[str, ...] = ()
    egress: Egress = field(default_factory=Egress)
    health_check: HealthCheck | None = None
    force_build: bool = False
    docker_template: str = "docker"
    services_memory_mb: int = 1024
    with_registry_auth: bool = False


class TemplateRequest(NamedTuple):
    sizes: dict[str, int | None]
    uploads: dict[str, Selection]  # By their hashes.
    recipe: Json
