"""The class that Harbor calls. It translates Harbor's settings and calls, and does no more."""

import asyncio
import codecs
import json
from collections import defaultdict
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from harbor.environments import definition
from harbor.environments.base import BaseEnvironment, ExecResult, ServiceOperationsUnsupportedError
from harbor.environments.capabilities import (
    EnvironmentCapabilities,
    EnvironmentResourceCapabilities,
)
from harbor.environments.docker.compose_env import ComposeInfraEnvVars, legacy_log_mount_env_vars
from harbor.environments.options import EnvironmentOptions
from harbor.models.task.config import NetworkMode, NetworkPolicy
from pydantic import Field

from aenv.client.api import connect
from aenv.errors import AenvError
from aenv.integrations.harbor.compose import describe_failures
from aenv.integrations.harbor.compose_files import PROJECT_FOLDER
from aenv.integrations.harbor.sandboxes import Egress, LeasedSandbox
from aenv.integrations.harbor.setups import Setup, Setups
from aenv.integrations.harbor.shells import Command, ContainerShell, OnOutput, Shell
from aenv.integrations.harbor.tasks import MAIN_SERVICE, HealthCheck, Task
from aenv.integrations.harbor.threads import in_thread

User = str | int | None


class AenvOptions(EnvironmentOptions):  # type: ignore[misc]
    default_memory_mb: int = Field(2048, ge=128, description="For a task that names none.")
    services_memory_mb: int = Field(
        1024, ge=0, description="What a Compose task gets on top, for Docker and other services."
    )
    docker_template: str = Field("docker", description="The template that runs Compose tasks.")
    with_registry_auth: bool = Field(False, description="Lend the node your `docker login`.")


class AenvEnvironment(BaseEnvironment):  # type: ignore[misc]
    """Gives each trial a fork of its task's running set-up."""

    options_model = AenvOptions
    # Harbor makes each trial's environment on its own, so they can meet only in the class.
    _setups: ClassVar[Setups] = Setups()
    _running: tuple[LeasedSandbox, Setup] | None = None
    _stopped_services: frozenset[str] = frozenset()

    @staticmethod
    def type() -> str:
        return "aenv"

    @classmethod
    def preflight(cls, kwargs: dict[str, Any] | None = None) -> None:
        cls.parse_options(kwargs)
        try:
            with connect() as client:
                client.call("GET", "/v2/sandboxes", params={"limit": 1})
        except AenvError as error:
            raise SystemExit(f"aenv: {error}") from None

    @classmethod
    def resource_capabilities(cls) -> EnvironmentResourceCapabilities:
        return EnvironmentResourceCapabilities(cpu_limit=True, memory_limit=True)

    @property
    def capabilities(self) -> EnvironmentCapabilities:
        return EnvironmentCapabilities(
            docker_compose=True,
            disable_internet=True,
            dynamic_network_policy=True,
            network_allowlist=True,
            network_allowlist_hostnames=True,
            network_allowlist_wildcard_hostnames=True,
            network_allowlist_ipv4_addresses=True,
            network_allowlist_ipv4_cidrs=True,
        )

    async def start(self, force_build: bool) -> None:
        task = await in_thread(lambda _: self._task(force_build))
        trial = self.trial_paths.trial_dir
        labels = {"harbor.job": trial.parent.name, "harbor.task": self.environment_name}
        with suppress(OSError, ValueError, KeyError):  # A trial may run outside any job.
            config = await in_thread(lambda _: self.trial_paths.config_path.read_bytes())
            labels["harbor.job_id"] = json.loads(config)["job_id"] or ""
        self._running = await self._setups.start_trial(task, labels, trial.name, self.logger)
        self.logger.debug("aenv: the trial runs in sandbox %s", self._running[0].id)
        await self._upload_environment_dir_after_start()

    async def stop(self, delete: bool) -> None:
        if self._running is None:
            return
        (sandbox, setup), self._running = self._running, None
        if not delete:
            self._setups.kept.add(sandbox.id)
        try:
            await self._warn_of_failed_services(sandbox, setup)
        finally:
            await in_thread(lambda _: sandbox.kill() if delete else sandbox.pause(None))
        if not delete:
            self.logger.info("aenv: sandbox %s is kept, paused", sandbox.id)

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: User = None,
    ) -> ExecResult:
        cwd, user = cwd or self.task_env_config.workdir, _name(self._resolve_user(user))
        wanted = Command(["bash", "-c", command], cwd, self._merge_env(env), user, timeout_sec)
        return await self._run(self._shell(), wanted)

    async def service_exec(
        self,
        command: str,
        *,
        service: str | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: User = None,
    ) -> ExecResult:
        if self.is_main_service(service):
            return await self.exec(command, cwd, env, timeout_sec, user)
        wanted = Command(["sh", "-c", command], cwd, env, _name(user), timeout_sec)
        return await self._run(self._shell(service), wanted)

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        upload = partial(self._shell().upload, Path(source_path), str(target_path))
        await in_thread(lambda _: upload(is_folder=False))

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        upload = partial(self._shell().upload, Path(source_dir), str(target_dir))
        await in_thread(lambda _: upload(is_folder=True))

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        await self.service_download_file(source_path, target_path)

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        await self.service_download_dir(source_dir, target_dir)

    async def service_download_file(
        self, source_path: str, target_path: Path | str, *, service: str | None = None
    ) -> None:
        shell = self._shell(service)
        await in_thread(lambda _: shell.download_file(str(source_path), Path(target_path)))

    async def service_download_dir(
        self, source_dir: str, target_dir: Path | str, *, service: str | None = None
    ) -> None:
        shell = self._shell(service)
        await in_thread(lambda _: shell.download_folder(str(source_dir), Path(target_dir)))

    async def stop_service(self, service: str) -> None:
        self._stopped_services |= {service}
        await in_thread(self._container(service).stop)

    async def _warn_of_failed_services(self, sandbox: LeasedSandbox, setup: Setup) -> None:
        """A service that died, as for want of memory, would else show only as a low score."""
        expected = [x for name, x in setup.containers.items() if name not in self._stopped_services]
        with suppress(AenvError, RuntimeError):  # The trial may have broken its sandbox.
            describe = partial(describe_failures, sandbox.guest, expected)
            if expected and (failures := await in_thread(describe)):
                self.logger.warning("aenv: in %s, %s", self.trial_paths.trial_dir.name, failures)

    async def _apply_network_policy(self, network_policy: NetworkPolicy) -> None:
        sandbox, _ = self._started()
        await in_thread(lambda _: sandbox.set_egress(_egress(network_policy)))

    @property
    def _compose_files(self) -> tuple[Path, ...]:
        own = self.environment_dir / definition.COMPOSE_FILE_NAME
        return (*[own] * own.exists(), *self.extra_docker_compose_paths)

    @property
    def _uses_compose(self) -> bool:
        return bool(self._compose_files)

    def _validate_definition(self) -> None:
        folder = self.environment_dir
        definition.require_agent_environment_definition(
            folder,
            docker_image=self.task_env_config.docker_image,
            extra_docker_compose_paths=self.extra_docker_compose_paths,
        )
        if self._host_mounts:
            raise ValueError(
                f"aenv does not support mounts, such as {self._host_mounts[0]['target']}"
            )
        # It may be a file for the agent, so it is no error. But a task that needs it would score 0.
        for name in "docker-compose.yml", "compose.yaml", "compose.yml":
            if (folder / name).exists() and not self._uses_compose:
                wanted = definition.COMPOSE_FILE_NAME
                self.logger.warning(
                    "%s is not run, since Harbor reads only %s", folder / name, wanted
                )

    def _task(self, force_build: bool) -> Task:
        config, folder, options = self.task_env_config, self.environment_dir, self.options
        is_prebuilt = definition.should_use_prebuilt_docker_image(
            folder, docker_image=config.docker_image, force_build=force_build
        )
        image = config.docker_image if is_prebuilt else None
        memory = _even(self._effective_memory_mb or options.default_memory_mb)
        cpus = self._effective_cpus and int(self._effective_cpus)
        compose_env = ComposeInfraEnvVars(
            main_image_name="task-main",
            context_dir=PROJECT_FOLDER,
            prebuilt_image_name=image,
            cpus=cpus or 0,  # To Docker, that is no limit.
            memory=f"{memory}M",
        ).to_env_dict() | legacy_log_mount_env_vars(self._mounts, host_value="target")
        health = None
        if check := config.healthcheck:
            patience = check.start_period_sec + check.retries * check.interval_sec
            health = HealthCheck(check.command, check.timeout_sec, patience)
        return Task(
            name=self.environment_name,
            folder=folder.resolve(),
            content_hash=self.environment_id,
            image=image,
            compose_files=self._compose_files,
            cpus=cpus,
            memory_mb=memory,
            disk_mb=self._effective_storage_mb,
            workdir=config.workdir,
            env=tuple(sorted(self._startup_env().items())),
            compose_env=tuple(compose_env.items()),
            log_folders=tuple(self._mount_targets(writable_only=True)),
            egress=_egress(self.network_policy),
            health_check=health,
            force_build=force_build,
            docker_template=options.docker_template,
            services_memory_mb=_even(options.services_memory_mb),
            with_registry_auth=options.with_registry_auth,
        )

    def _started(self) -> tuple[LeasedSandbox, Setup]:
        if self._running is None:
            raise RuntimeError("the environment is not running")
        return self._running

    def _shell(self, service: str | None = None) -> Shell:
        if service and service != MAIN_SERVICE:
            return self._container(service)
        sandbox, setup = self._started()
        return setup.shell(sandbox.guest)

    def _container(self, service: str) -> ContainerShell:
        sandbox, setup = self._started()
        if service not in setup.containers:
            raise ServiceOperationsUnsupportedError(f"the task has no Compose service {service!r}")
        return ContainerShell(sandbox.guest, setup.containers[service])

    async def _run(self, shell: Shell, command: Command) -> ExecResult:
        result = await in_thread(partial(shell.run, command, on_output=self._relay()))
        return ExecResult(stdout=result.stdout, stderr=result.stderr, return_code=result.code)

    def _relay(self) -> OnOutput | None:
        """Pass a command's output from its thread to whoever Harbor has listening."""
        if (callback := self._output_callback()) is None:
            return None
        loop = asyncio.get_running_loop()
        decoders: dict[str, codecs.IncrementalDecoder] = defaultdict(
            partial(codecs.getincrementaldecoder("utf-8"), "replace")
        )

        def relay(channel: str, data: bytes) -> None:
            text = decoders[channel].decode(data)
            asyncio.run_coroutine_threadsafe(callback(text, channel), loop).result()

        return relay


def _egress(policy: NetworkPolicy) -> Egress:
    return Egress(policy.network_mode == NetworkMode.PUBLIC, tuple(policy.allowed_hosts))


def _name(user: User) -> str | None:
    return None if user is None else str(user)


def _even(mebibytes: int) -> int:
    return mebibytes + mebibytes % 2
