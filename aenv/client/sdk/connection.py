"""Decides which node the SDK talks to, and builds its sandbox objects from the node's replies."""

import os
from collections.abc import Callable
from typing import Any, TypeVar, cast

from e2b import ApiParams, AuthenticationException, ConnectionConfig
from e2b.sandbox.main import SandboxBase
from e2b.sandbox.utils import class_method_variant
from packaging.version import Version

from aenv.client.api import Json
from aenv.client.login import find_login, read_saved
from aenv.errors import HostError

S = TypeVar("S", bound=SandboxBase)
F = TypeVar("F")


def also_on_class(name: str) -> Callable[[F], F]:
    """The SDK's decorator, with types: called on the class, the method is the one named."""
    return cast(Callable[[F], F], cast(Any, class_method_variant)(name))


def with_node(options: ApiParams) -> ApiParams:
    """Complete the SDK's options so that they name a node. By itself it would use E2B's cloud."""
    options = options.copy()
    url = options.get("api_url") or os.environ.get("E2B_API_URL")
    has_domain = options.get("domain") or os.environ.get("E2B_DOMAIN")
    if not url and has_domain:
        return options
    try:
        if not url:
            login = find_login()
            url, options["api_key"] = login.url, options.get("api_key") or login.key
        elif not (options.get("api_key") or os.environ.get("E2B_API_KEY")):
            options["api_key"] = _saved_key(url)
    except HostError as error:
        raise AuthenticationException(str(error)) from None
    options["api_url"] = url
    # Without TLS, a node is reached at one address for everything.
    if not options.get("sandbox_url") and not (has_domain and url.startswith("https://")):
        options["sandbox_url"] = _other_url(url, "E2B_SANDBOX_URL")
    return options


def content_url(options: ApiParams) -> str | None:
    """Where volumes' content goes, by the options of `with_node`. None leaves it to the domain."""
    url = options.get("api_url")
    return _other_url(url, "E2B_VOLUME_API_URL") if url else None


def _other_url(api_url: str, variable: str) -> str:
    """A variable's URL counts only for the node that the variables name."""
    return (api_url == os.environ.get("E2B_API_URL") and os.environ.get(variable)) or api_url


def _saved_key(url: str) -> str:
    saved = read_saved()
    if saved is None or saved.url != url.rstrip("/"):  # Its key must go to no other node.
        raise HostError(f"no key is known for {url}: pass api_key, or set E2B_API_KEY")
    return saved.key


def build(kind: type[S], described: Json, options: dict[str, Any]) -> S:
    """Make the object for a sandbox that the node has described, as the SDK's `create` does."""
    headers = {
        "E2b-Sandbox-Id": described["sandboxID"],
        "E2b-Sandbox-Port": str(ConnectionConfig.envd_port),
        "X-Access-Token": described["envdAccessToken"],
    }
    return kind(
        sandbox_id=described["sandboxID"],
        sandbox_domain=described["domain"],
        envd_version=Version(described["envdVersion"]),
        envd_access_token=described["envdAccessToken"],
        traffic_access_token=described["trafficAccessToken"],
        connection_config=ConnectionConfig(extra_sandbox_headers=headers, **options),
    )


def build_each(
    kind: type[S], children: list[Json | Exception], options: dict[str, Any]
) -> list[S | Exception]:
    return [x if isinstance(x, Exception) else build(kind, x, options) for x in children]
