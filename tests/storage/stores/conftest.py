from contextlib import ExitStack
from functools import cache

import botocore.session
import pytest

from aenv import retry
from aenv.storage.stores import bucket
from tests.support import mock_buckets

SPEED_UP = 20


@pytest.fixture(scope="module", autouse=True)
def one_api_description():
    """Each new client would read and parse the whole description of S3 again."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(botocore.session, "create_loader", cache(botocore.session.create_loader))
        yield


@pytest.fixture
def serve(monkeypatch):
    """Starts a mock of a service, with its real limits."""
    for name, value in mock_buckets.VARIABLES.items():
        monkeypatch.setenv(name, value)
    with ExitStack() as servers:
        yield lambda kind: servers.enter_context(kind().serving())


@pytest.fixture
def serve_fast(serve, monkeypatch):
    """The same, but the service's interval between writes and the client's waits are shorter."""
    monkeypatch.setattr(bucket, "DEFAULT_RETRY_AFTER", bucket.DEFAULT_RETRY_AFTER / SPEED_UP)
    monkeypatch.setattr(retry, "MIN_RETRY_DELAY", retry.MIN_RETRY_DELAY / SPEED_UP)
    monkeypatch.setattr(retry, "MAX_RETRY_DELAY", retry.MAX_RETRY_DELAY / SPEED_UP)

    def start(kind):
        server = serve(kind)
        server.write_interval /= SPEED_UP
        return server

    return start
