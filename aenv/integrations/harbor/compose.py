"""A task of several services, which Docker Compose runs inside the sandbox."""

import json
import logging
import os
import shlex
import tempfile
from collections.abc import Collection
from pathlib import Path

from aenv.client.api import ApiError, Client, Json, segment
from aenv.client.builds import variable_steps
from aenv.client.dockerfile.context import Context, InlineFile, Selection
from aenv.client.envd import Guest
from aenv.errors import NotFound
from aenv.integrations.harbor.compose_files import PROJECT_FOLDER
from aenv.integrations.harbor.compose_sources import ComposeSources
from aenv.integrations.harbor.shells import Command, Shell
from aenv.integrations.harbor.tasks import KEEP_ALIVE, MAIN_SERVICE, Task, TemplateRequest
from aenv.integrations.harbor.threads import Cancellation

PROBE_TIMEOUT = 60

_FOLDER = "/task"
_COMPOSE = "docker", "compose", "--project-name=task", f"--project-directory={PROJECT_FOLDER}"
# Docker's own program reads these, so the client's must not replace the sandbox's.
_NOT_PASSED = ("PATH", "HOME", "PWD", "DOCKER_HOST", "DOCKER_CONFIG", "DOCKER_CONTEXT")
_STOP_DOCKER = "pkill -x dockerd && while pgrep -x dockerd >/dev/null; do sleep 0.2; done"

log = logging.getLogger(__name__)


class ComposeProject:
    def __init__(self, client: Client, task: Task) -> None:
        self._task = task
        given = dict((*task.env, *task.compose_env))
        known = {k: v for k, v in (os.environ | given).items() if k not in _NOT_PASSED}
        in_sandbox = {"HOME": "~", "PWD": PROJECT_FOLDER}
        self._sources = ComposeSources(task.folder, task.compose_files, in_sandbox | known)
        wanted = self._sources.variables() | given.keys()
        self._env = {name: value for name, value in known.items() if name in wanted}
        self.sandbox_env: dict[str, str] = {}
        self.request = self._template_request(self._disk_size(client))

    def start(self, guest: Guest, cancellation: Cancellation) -> dict[str, str]:
        """Bring the services up, and return the container of each."""
        task, shell = self._task, Shell(guest)
        # The sandbox plays the host, so that other services can mount the logs as well.
        volumes = [{"type": "bind", "source": path, "target": path} for path in task.log_folders]
        env = {name: value.replace("$", "$$") for name, value in task.env}
        is_limited = MAIN_SERVICE in self._sources.limited_services
        limits = {} if is_limited else {"mem_limit": f"{task.memory_mb}m"}
        last = _main_service(environment=env, volumes=volumes, **limits)
        texts = [self._first_file(), *(file.text for file in self._sources.files), last]
        with tempfile.TemporaryDirectory() as folder:
            for number, text in enumerate(texts):
                Path(folder, f"{number}.yaml").write_text(text, encoding="utf-8")
            shell.upload(Path(folder), f"{_FOLDER}/run", is_folder=True)
        compose = shlex.join([*_COMPOSE, *_file_options("run", len(texts))])
        script = f"""
            {compose} up --detach --wait --no-build || {{ {compose} logs --tail=20 >&2; exit 1; }}
            docker ps --all --format '{{{{.Label "com.docker.compose.service"}}}} {{{{.ID}}}}'
        """
        up = Command(["bash", "-c", script], PROJECT_FOLDER, self._env, "root")
        done = shell.run(up, cancellation)
        listed = map(str.split, done.check(f"`docker compose up` of {task.name}").splitlines())
        return {words[0]: words[1] for words in listed if len(words) == 2}

    def _first_file(self) -> str:
        """What Harbor says of the main service, before the task's own files."""
        if self._task.image:
            return _main_service(image=self._task.image, command=KEEP_ALIVE)
        has_dockerfile = (self._task.folder / "Dockerfile").exists()
        build = {"build": {"context": PROJECT_FOLDER}} if has_dockerfile else {}
        return _main_service(command=KEEP_ALIVE, **build)

    def _template_request(self, disk_mb: int | None) -> TemplateRequest:
        """Build and pull the images in a template's build, whose cache outlasts this job."""
        task = self._task
        texts, names = self._sources.for_build()
        texts = [self._first_file(), *texts]
        own = Context(task.folder, None).gather(["."]).files
        files = Selection(
            {f"environment/{name}": file for name, file in own.items()}
            | {f"build/{n}.yaml": InlineFile(text.encode(), 0o644) for n, text in enumerate(texts)}
        )
        # ARG keeps the values out of the log, and out of the template's sandboxes.
        used = {name: self._env[name] for name in sorted(names & self._env.keys())}
        compose = shlex.join([*_COMPOSE, "--progress=plain", *_file_options("build", len(texts))])
        script = (
            f"mkdir -p {PROJECT_FOLDER} && cd {PROJECT_FOLDER} && start-docker && {compose} build"
            f" && {compose} pull --policy=missing --ignore-buildable && {_STOP_DOCKER}"
        )
        steps: list[Json] = [
            {"type": "COPY", "args": [".", _FOLDER, "0"], "filesHash": (digest := files.digest())},
            *variable_steps("ARG", used),
            {"type": "RUN", "args": [script, "root"]},
        ]
        memory = task.memory_mb + task.services_memory_mb
        return TemplateRequest(
            sizes={"cpuCount": task.cpus, "memoryMB": memory, "diskSizeMB": disk_mb},
            uploads={digest: files},
            recipe={"fromTemplate": task.docker_template, "steps": steps},
        )

    def _disk_size(self, client: Client) -> int | None:
        task, name = self._task, self._task.docker_template
        try:
            size = client.call("GET", f"/snapshots/{segment(name)}/image-config")["diskSizeMB"]
        except ApiError as error:
            if error.status != 404:
                raise
            raise NotFound(
                f"{task.name} has several services, which need the template {name}\n"
                "Make it with `aenv build-docker`."
            ) from None
        if task.disk_mb and task.disk_mb < size:
            log.warning(
                "%s gets the %d MiB of disk that the template %s has", task.name, size, name
            )
        return max(task.disk_mb or 0, size)


def describe_failures(guest: Guest, containers: Collection[str], cancellation: Cancellation) -> str:
    """Say which of these containers have ended with an error, with the last that they printed."""
    script = """
        docker ps --all --filter=status=exited --filter=status=restarting "$@" \\
            --format '{{.ID}} {{.Label "com.docker.compose.service"}} {{.Status}}' |
        while read -r id service status; do
            [[ $status != "Exited (0)"* ]] || continue
            echo "service $service: $status"
            docker logs --tail=20 "$id" 2>&1 | tail -c 4000
        done
    """
    filters = [f"--filter=id={container}" for container in containers]
    command = Command(["bash", "-c", script, "bash", *filters], user="root", timeout=PROBE_TIMEOUT)
    return Shell(guest).run(command, cancellation).stdout.strip()


def _main_service(**fields: object) -> str:
    return json.dumps({"services": {MAIN_SERVICE: fields}}, ensure_ascii=False)


def _file_options(folder: str, count: int) -> list[str]:
    return [f"--file={_FOLDER}/{folder}/{number}.yaml" for number in range(count)]
