"""Most of these tests share one sandbox, and keep out of each other's way by folder."""

import secrets
from collections.abc import Callable, Iterator
from functools import partial

import httpx
import pytest
from e2b import Sandbox

from tests.support.harness import WAIT_TIMEOUT, Node, run


@pytest.fixture(scope="module")
def shared(node: Node) -> Iterator[Sandbox]:
    sandbox = node.create(envs={"FROM_CREATE": "create", "BOTH": "create"})
    yield sandbox
    sandbox.kill()


@pytest.fixture
def folder(shared: Sandbox) -> str:
    path = f"/home/user/{secrets.token_hex(4)}"
    shared.files.make_dir(path)
    return path


@pytest.fixture
def sh(shared: Sandbox) -> Callable[..., str]:
    return partial(run, shared)


@pytest.fixture
def envd(shared: Sandbox) -> Iterator[httpx.Client]:
    """A raw client of envd, for requests that the SDK does not send."""
    headers = shared.connection_config.sandbox_headers
    with httpx.Client(
        base_url=shared.envd_api_url, headers=headers, timeout=WAIT_TIMEOUT, trust_env=False
    ) as client:
        yield client
