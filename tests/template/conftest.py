import subprocess
import uuid

import pytest
from e2b import Template

from tests.support.harness import AENV
from tests.template.images.registry import private_registry, registry  # noqa: F401


@pytest.fixture
def name():
    return f"t-{uuid.uuid4().hex[:8]}"


@pytest.fixture(scope="session")
def build(node):
    """Builds through the SDK, and gives the lines of the log."""

    def build(template, name, on=node, **options):
        lines = []
        listen = lambda entry: lines.append(entry.message)  # noqa: E731
        Template.build(template, name, on_build_logs=listen, **on.sdk, **options)
        return lines

    return build


@pytest.fixture(scope="session")
def aenv(node):
    return lambda *words: subprocess.run([*AENV, *words], capture_output=True, text=True)
