"""`--record=FILE`: keeps each test's outcome, so that a long run can be done in parts."""

import hashlib
import json
import os
import subprocess
from collections import Counter
from pathlib import Path

import pytest

PASSED, FAILED, NOT_RUN, LEFT = "passed", "failed", "not run", "left to run"
# An outcome under other values of these says nothing about this run.
SETTINGS = "AENV_VMM", "AENV_OUTER_VM", "AENV_WORKERS", "AENV_BASE_CPUS"
MAX_REASON = 300
_RECORD = pytest.StashKey["Record"]()


def pytest_addoption(parser):
    parser.addoption(
        "--record",
        type=Path,
        metavar="FILE",
        help="add each outcome to FILE, and leave out the tests that have passed at this commit",
    )
    parser.addoption(
        "--record-since",
        metavar="COMMIT",
        help="with --record, also accept outcomes at COMMIT and at the commits after it",
    )


def pytest_configure(config):
    if path := config.getoption("--record"):
        record = Record(path.absolute(), config.rootpath, config.getoption("--record-since"))
        config.pluginmanager.register(Recorder(record))
        config.stash[_RECORD] = record
    elif config.getoption("--record-since"):
        raise pytest.UsageError("--record-since needs --record")


def recorded(config):
    """Map each test to its newest entry that holds for this run; empty without `--record`."""
    return config.stash[_RECORD].latest() if _RECORD in config.stash else {}


class Record:
    """A file with a line of JSON for each outcome. Several runs may add to it at once."""

    def __init__(self, path, checkout, since=None):
        self.path = path
        self.commit = describe_checkout(checkout)
        self.settings = describe_settings()
        self._accepted = {self.commit}
        if since:
            git(checkout, "merge-base", "--is-ancestor", since, "HEAD")
            self._accepted |= {*git(checkout, "rev-list", "HEAD", "--not", f"{since}^@").split()}
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()

    def add(self, test, reports):
        outcome, reason = judge(reports)
        entry = {"test": test, "outcome": outcome, "reason": reason[:MAX_REASON]}
        entry["seconds"] = round(sum(report.duration for report in reports), 1)
        entry["properties"] = reports[-1].user_properties
        entry |= {"commit": self.commit, "settings": self.settings}
        with self.path.open("a") as file:
            file.write(json.dumps(entry) + "\n")

    def latest(self):
        """Map each test to its newest entry that holds for this run."""
        found = {}
        for number, line in enumerate(self.path.read_text().splitlines(), 1):
            try:
                entry = json.loads(line)
            except ValueError:
                raise pytest.UsageError(f"line {number} of {self.path} is no JSON") from None
            if entry["commit"] in self._accepted and entry["settings"] == self.settings:
                found[entry["test"]] = entry
        return found


class Recorder:
    """Leaves out what has passed, records the rest, and reports on all that was asked for."""

    def __init__(self, record):
        self._record = record
        self._names = {}
        self._wanted = []
        self._reports = []

    @pytest.hookimpl(wrapper=True)
    def pytest_collection_modifyitems(self, config, items):
        self._names = {item: item.nodeid for item in items}  # xdist is about to add to them.
        yield
        self._wanted = [self._names[item] for item in items]
        getattr(config, "workeroutput", {})["wanted"] = self._wanted
        outcomes = self._outcomes()
        done = {item for item in items if outcomes[self._names[item]] == PASSED}
        config.hook.pytest_deselected(items=list(done))
        items[:] = [item for item in items if item not in done]

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node):
        self._wanted = getattr(node, "workeroutput", {}).get("wanted", self._wanted)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item):
        report = yield
        self._reports = [report] if report.when == "setup" else [*self._reports, report]
        if report.when == "teardown" and not item.config.getoption("setuponly"):
            self._record.add(self._names[item], self._reports)
        return report

    def pytest_sessionfinish(self, session):
        if session.exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED and self._wanted:
            session.exitstatus = pytest.ExitCode.OK

    def pytest_terminal_summary(self, terminalreporter):
        terminalreporter.section(f"the record in {self._record.path}")
        latest = self._record.latest()
        entries = [latest[test] for test in self._wanted if test in latest]
        for entry in entries:
            if entry["outcome"] != PASSED:
                terminalreporter.line("{outcome}: {test}: {reason}".format_map(entry))
        for commit, count in Counter(entry["commit"] for entry in entries).items():
            edited = ", with uncommitted changes" if "+" in commit else ""
            terminalreporter.line(f"{count} ran at {commit[:7]}{edited}")
        counts = Counter(self._outcomes().values())
        totals = ", ".join(f"{counts[each]} {each}" for each in (PASSED, FAILED, NOT_RUN, LEFT))
        terminalreporter.line(f"Of {len(self._wanted)} tests: {totals}.")

    def _outcomes(self):
        latest = self._record.latest()
        return {test: latest[test]["outcome"] if test in latest else LEFT for test in self._wanted}


def judge(reports):
    """The outcome of a test and its reason, from the reports of its set-up, call and teardown."""
    for report in reports:
        if report.failed:
            crash = getattr(report.longrepr, "reprcrash", None)
            return FAILED, (crash.message if crash else report.longreprtext).split("\n")[0]
    for report in reports:
        if report.skipped:
            why = report.wasxfail if hasattr(report, "wasxfail") else report.longrepr[2]
            return NOT_RUN, why.removeprefix("Skipped: ")
    return PASSED, ""


def describe_checkout(checkout):
    """The commit, and a digest of whatever differs from it."""
    commit = git(checkout, "rev-parse", "HEAD").strip()
    added = git(checkout, "ls-files", "-z", "--others", "--exclude-standard").split("\0")[:-1]
    changes = git(checkout, "diff", "--binary", "HEAD")
    changes += git(checkout, "hash-object", "--", *added) if added else ""
    return f"{commit}+{digest(changes.encode())}" if changes else commit


def describe_settings():
    settings = {name: os.environ[name] for name in SETTINGS if name in os.environ}
    if program := os.environ.get("AENV_FIRECRACKER"):
        settings["AENV_FIRECRACKER"] = digest(Path(program).read_bytes())
    return settings


def digest(content):
    return hashlib.sha256(content).hexdigest()[:12]


def git(checkout, *arguments):
    # The tests run as root, often in a checkout of the user who called sudo.
    command = ["git", "-c", "safe.directory=*", "--no-optional-locks", *arguments]
    done = subprocess.run(command, cwd=checkout, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise pytest.UsageError(f"--record: `git {' '.join(arguments)}` failed. {done.stderr}")
    return done.stdout
