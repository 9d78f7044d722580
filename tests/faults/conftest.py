from contextlib import ExitStack

import pytest

from tests.faults.counts import PROPERTY, Counts, Part
from tests.faults.harness import FaultHarness
from tests.support.record import recorded


def count_whole_matrix(config):
    """Count the parts that this run and the record have, if the whole matrix was asked for."""
    if hasattr(config, "workerinput") or not any("whole_matrix.py" in x for x in config.args):
        return None
    if config.getoption("--record"):
        tests = [entry["properties"] for entry in recorded(config).values()]
    else:
        reporter = config.pluginmanager.get_plugin("terminalreporter")
        reports = reporter.getreports("passed") + reporter.getreports("failed")
        tests = [getattr(report, "user_properties", ()) for report in reports]
    return Counts([Part.parse(value) for each in tests for name, value in each if name == PROPERTY])


def pytest_sessionfinish(session):
    counts = count_whole_matrix(session.config)
    if counts and counts.is_short and not session.config.getoption("collectonly"):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    if counts := count_whole_matrix(config):
        terminalreporter.section("the fault matrix")
        for line in counts.lines():
            terminalreporter.line(line)


@pytest.fixture(scope="package")
def start_harness(shared_node, tmp_path_factory):
    def start():
        pristine = shared_node.home.with_name("pristine")
        harness = FaultHarness(tmp_path_factory.mktemp("faults"), pristine)
        stack.callback(harness.close)
        stack.callback(harness.verify_restorable)
        return harness

    with ExitStack() as stack:
        yield start


@pytest.fixture(scope="package")
def shared_harness(start_harness):
    return start_harness()


@pytest.fixture
def harness(shared_harness, request):
    """The node that all tests share. It is reset after a failure, which must not spread."""
    failures = request.session.testsfailed
    yield shared_harness
    if request.session.testsfailed > failures:
        shared_harness.reset()
