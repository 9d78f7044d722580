import pytest

from tests.faults.harness import FaultHarness


@pytest.fixture(scope="package")
def shared_harness(shared_node, tmp_path_factory):
    harness = FaultHarness(
        tmp_path_factory.mktemp("faults"), shared_node.home.with_name("pristine")
    )
    try:
        yield harness
        harness.verify_restorable()
    finally:
        harness.close()


@pytest.fixture
def harness(shared_harness, request):
    """The node that all tests share. It is reset after a failure, which must not spread."""
    failures = request.session.testsfailed
    yield shared_harness
    if request.session.testsfailed > failures:
        shared_harness.reset()
