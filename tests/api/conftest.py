"""The SDK in both of its flavours, and a name server."""

import asyncio
import inspect
from functools import partial

import pytest
from e2b import AsyncSandbox, Sandbox

from aenv.vm import linux
from tests.api.fake_network import RESOLV_CONF, NameServer


class BlockingWrapper:
    """Makes the calls of the async SDK block, so that one test serves both flavours."""

    def __init__(self, target, runner):
        self._target, self._runner = target, runner

    def __getattr__(self, name):
        return self._wrap(getattr(self._target, name))

    def __call__(self, *arguments, **options):
        result = self._target(*arguments, **options)
        return self._wrap(self._runner.run(result) if inspect.iscoroutine(result) else result)

    def _wrap(self, value):
        if isinstance(value, list):
            return [self._wrap(each) for each in value]
        is_async = callable(value) or type(value).__module__.startswith("e2b.sandbox_async")
        return BlockingWrapper(value, self._runner) if is_async else value


@pytest.fixture(params=["sync", "async"])
def sdk(request, node, tidy):
    """`Sandbox`, then `AsyncSandbox`."""
    with asyncio.Runner() as runner:
        yield Sandbox if request.param == "sync" else BlockingWrapper(AsyncSandbox, runner)


@pytest.fixture
def create(sdk, node):
    return partial(sdk.create, timeout=3600, **node.sdk)


@pytest.fixture(scope="module")
def name_server(shared_node, tmp_path_factory):
    """Install the only name server of this mount namespace, and of nodes that start later."""
    with NameServer() as server:
        settings = tmp_path_factory.mktemp("dns") / "resolv.conf"
        # Nothing listens at the first, so whoever asks must go on to the second.
        settings.write_text(f"nameserver 127.0.0.52\nnameserver {server.ADDRESS}\n")
        linux.bind(settings, RESOLV_CONF)
        yield server
        linux.unmount(RESOLV_CONF)
