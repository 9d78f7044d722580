"""Finds the credentials that `docker login` or a credential helper has for a registry."""

import base64
import json
import os
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

from aenv.errors import HostError
from aenv.image_names import DOCKER_HUB, registry_of

HELPER_TIMEOUT = 120

_DOCKER_HUB_KEY = "https://index.docker.io/v1/"


class RegistryLogin(NamedTuple):
    username: str
    password: str

    def to_json(self) -> dict[str, str]:
        """Give it in the form of a build's `fromImageRegistry`."""
        return {"type": "registry", **self._asdict()}


def find_registry_login(registry: str) -> RegistryLogin | None:
    file = Path(os.environ.get("DOCKER_CONFIG") or Path.home() / ".docker", "config.json")
    key = _DOCKER_HUB_KEY if registry == DOCKER_HUB else registry
    try:
        config = json.loads(file.read_bytes())
        if helper := config.get("credHelpers", {}).get(key) or config.get("credsStore"):
            return _ask_helper(f"docker-credential-{helper}", key)
        for name, entry in config.get("auths", {}).items():
            if registry_of(re.sub("^https?://", "", name) + "/") == registry and entry.get("auth"):
                return RegistryLogin(*base64.b64decode(entry["auth"]).decode().split(":", 1))
    except FileNotFoundError:
        return None
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise HostError(f"cannot read the logins in {file}: {error}") from None
    return None


def _ask_helper(program: str, key: str) -> RegistryLogin | None:
    try:
        done = subprocess.run(
            [program, "get"], input=key, capture_output=True, text=True, timeout=HELPER_TIMEOUT
        )
        if done.returncode == 0:
            answer = json.loads(done.stdout)
            if answer["Username"] == "<token>":
                raise HostError(f"{program} gave an identity token, which only a node can use")
            return RegistryLogin(answer["Username"], answer["Secret"])
    except (OSError, ValueError, KeyError, subprocess.TimeoutExpired) as error:
        raise HostError(f"the credential helper {program} failed: {error}") from None
    if "credentials not found" in done.stdout:
        return None
    raise HostError(f"{program} failed: {(done.stdout + done.stderr).strip()[:500]}")
