"""Prepares the request that builds a Dockerfile on a node, which it asks about the base images."""

import base64
from collections.abc import Mapping
from dataclasses import dataclass, field
from http import HTTPStatus
from pathlib import Path

from aenv.build_plan import Run, Stage
from aenv.client.api import ApiError, Client, Json, segment
from aenv.client.dockerfile.context import Context
from aenv.client.dockerfile.parser import decode, parse_dockerfile
from aenv.client.dockerfile.planner import Base, Options, Planned, make_plan
from aenv.client.registry_logins import find_registry_login
from aenv.errors import InvalidRequest
from aenv.image_config import SDK_DEFAULT_IMAGE, ImageConfig
from aenv.image_names import registry_of


@dataclass
class BaseFinder:
    """Looks up what FROM names, and pins each image to the digest that it was planned from."""

    client: Client
    refresh: bool = True  # Ask the registry, however lately the node has.
    with_logins: bool = False
    logins: dict[str, Json] = field(default_factory=dict)  # Those that it used, by registry.

    def __call__(self, name: str) -> Base:
        try:
            return self._find(name)
        except ApiError as error:
            if error.status == HTTPStatus.UNAUTHORIZED:  # The key is wrong, not the Dockerfile.
                raise
            raise InvalidRequest(str(error)) from None

    def _find(self, name: str) -> Base:
        if SDK_DEFAULT_IMAGE.fullmatch(name):
            reply = self.client.call("GET", f"/snapshots/{segment('base')}/image-config")
            config = ImageConfig(**reply["config"])
            # A Dockerfile starts as root in /, whatever the sandboxes of `base` do.
            return Base(Stage(template="base"), config.replace(User=None))
        body: Json = {"image": name, "refresh": self.refresh}
        registry = registry_of(name)
        if self.with_logins and (login := find_registry_login(registry)):
            body["registry"] = self.logins[registry] = login.to_json()
        reply = self.client.call("POST", "/images/inspect", json=body)
        return Base(Stage(image=reply["image"]), ImageConfig(**reply["config"]))


def plan_dockerfile(path: Path, folder: Path, bases: BaseFinder, options: Options) -> Planned:
    """Plan a Dockerfile with `folder` as its context. An error names the file and the line."""
    try:
        dockerfile = parse_dockerfile(decode(path.read_bytes()))
        return make_plan(dockerfile, Context(folder, path), bases, options)
    except InvalidRequest as error:
        raise InvalidRequest(f"{path}: {error}") from None
    except OSError as error:
        raise InvalidRequest(f"cannot read {error.filename}: {error.strerror}") from None


def recipe_of(planned: Planned, bases: BaseFinder, secrets: Mapping[str, bytes]) -> Json:
    """Give the body that starts the build. It holds only the secrets that a step mounts."""
    runs = [step for step in planned.plan.steps if isinstance(step, Run)]
    used = {name for run in runs for name in run.ids_of("secret")}
    return {
        "plan": planned.plan.model_dump(exclude_none=True),
        "registries": bases.logins,
        "secrets": {name: base64.b64encode(secrets[name]).decode() for name in used},
    }
