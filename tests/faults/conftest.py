import pytest

from tests.faults.rig import Rig


@pytest.fixture(scope="package")
def _rig(shared_node, tmp_path_factory):
    rig = Rig(tmp_path_factory.mktemp("faults"), shared_node.home.with_name("pristine"))
    try:
        yield rig
        rig.audit()
    finally:
        rig.close()


@pytest.fixture
def rig(_rig, request):
    """One node serves all tests. What a failed one leaves must not fail the next."""
    failures = request.session.testsfailed
    yield _rig
    if request.session.testsfailed > failures:
        _rig.start_over()
