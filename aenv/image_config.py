"""The run-time configuration of an OCI image, which the client and the node both read. No I/O."""

import re
import shlex
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
DEFAULT_SHELL = ("/bin/sh", "-c")
# It stands for the template `base`.
SDK_DEFAULT_IMAGE = re.compile(r"(docker\.io/)?e2bdev/base(:latest)?")
# An image asks for systemd by naming one of these as its command.
SYSTEMD_PATHS = ("/sbin/init", "/usr/sbin/init", "/lib/systemd/systemd", "/usr/lib/systemd/systemd")

Text = Annotated[str, Field(pattern=r"^[^\x00]*$")]


class Health(BaseModel):
    """A HEALTHCHECK. Times are nanoseconds."""

    model_config = ConfigDict(frozen=True)

    Test: list[Text] | None = None
    Interval: int | None = None
    Timeout: int | None = None
    StartPeriod: int | None = None
    StartInterval: int | None = None
    Retries: int | None = None


class ImageConfig(BaseModel):
    """The `config` object of an image, with Docker's additions."""

    model_config = ConfigDict(frozen=True)

    Env: list[Text] | None = None
    User: Text | None = Field(None, max_length=513)
    WorkingDir: Text | None = Field(None, max_length=4095)
    Entrypoint: list[Text] | None = None
    Cmd: list[Text] | None = None
    Shell: list[Text] | None = None
    Healthcheck: Health | None = None
    Labels: dict[str, Any] | None = None
    ExposedPorts: dict[str, Any] | None = None
    Volumes: dict[str, Any] | None = None
    StopSignal: str | None = None
    OnBuild: list[Text] | None = None

    @property
    def env(self) -> dict[str, str]:
        pairs = (variable.partition("=") for variable in self.Env or ())
        return {name: value for name, equals, value in pairs if name and equals}

    @property
    def argv(self) -> list[str]:
        """What `docker run` would start."""
        return [*(self.Entrypoint or ()), *(self.Cmd or ())]

    @property
    def starts_systemd(self) -> bool:
        argv = self.argv
        words = argv[2].split() if len(argv) > 2 and tuple(argv[:2]) == DEFAULT_SHELL else argv
        return bool(words) and words[0] in SYSTEMD_PATHS

    @property
    def start_command(self) -> str | None:
        return None if self.starts_systemd else shlex.join(self.argv) or None

    @property
    def health_command(self) -> str | None:
        match self.Healthcheck and self.Healthcheck.Test:
            case ["CMD", *argv] if argv:
                return shlex.join(argv)
            case ["CMD-SHELL", script]:
                return shlex.join([*(self.Shell or DEFAULT_SHELL), script])
        return None

    def replace(self, **changes: object) -> "ImageConfig":
        return self.model_copy(update=changes)

    def to_json(self) -> dict[str, Any]:
        return self.model_dump(exclude_none=True)
