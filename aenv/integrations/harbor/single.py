"""A task of one container, whose image becomes the sandbox itself."""

from aenv.build_plan import Plan
from aenv.client.api import Client
from aenv.client.dockerfile.planner import Options, Planned
from aenv.client.dockerfile.request import BaseFinder, plan_dockerfile, recipe_of
from aenv.client.envd import TOOLS_DIR, Guest
from aenv.integrations.harbor.shells import Command, Shell
from aenv.integrations.harbor.tasks import KEEP_ALIVE, Task, TemplateRequest
from aenv.integrations.harbor.threads import Cancellation

ENTRYPOINT_LOG = "/tmp/.entrypoint.log"
ENTRYPOINT_PATIENCE = 30

# An entrypoint has done its set-up once it runs the command that it was given.
_START_ENTRYPOINT = f"""
    set -m # Or it would inherit SIGINT as ignored.
    "$@" </dev/null &>{ENTRYPOINT_LOG} &
    set +m
    PATH={TOOLS_DIR}
    while ((SECONDS < {ENTRYPOINT_PATIENCE})) && ! ps -o args | grep -qx '{KEEP_ALIVE[-1]}'; do
        if ! kill -0 $!; then
            wait $! || {{ status=$?; tail {ENTRYPOINT_LOG}; exit $status; }}
            break
        fi
        sleep 0.2
    done 2>/dev/null
"""


class SingleContainer:
    def __init__(self, client: Client, task: Task) -> None:
        bases = BaseFinder(client, refresh=task.force_build, with_logins=task.with_registry_auth)
        if task.image:
            stage, config = bases(task.image)
            planned = Planned(Plan(stages=[stage], config=config), {}, False, [])
        else:
            planned = plan_dockerfile(task.folder / "Dockerfile", task.folder, bases, Options())
        self._task = task
        self._config = planned.plan.config.replace(Cmd=list(KEEP_ALIVE))
        self.sandbox_env = dict(task.env)
        self.request = TemplateRequest(
            sizes={"cpuCount": task.cpus, "memoryMB": task.memory_mb, "diskSizeMB": task.disk_mb},
            uploads={digest: upload.files for digest, upload in planned.uploads.items()},
            recipe=recipe_of(planned, bases, {}) | {"systemd": self._config.starts_systemd},
        )

    def start(self, guest: Guest, cancellation: Cancellation) -> dict[str, str]:
        if self._config.Entrypoint and not self._config.starts_systemd:
            argv = [f"{TOOLS_DIR}/bash", "-c", _START_ENTRYPOINT, "start", *self._config.argv]
            started = Shell(guest).run(Command(argv), cancellation)
            started.check(f"the ENTRYPOINT of {self._task.name}")
        return {}
