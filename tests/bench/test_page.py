"""The page of `aenv bench --report`, its sizing and its file. Nothing here runs a guest."""

import json
import os
import re
import socket
import subprocess

import pytest
import trio
from typer.testing import CliRunner

from aenv.bench import host_facts, runner, sweeps
from aenv.bench.context import NotRun
from aenv.bench.levels import ATTEMPT_TIMEOUT, Level
from aenv.bench.page import plots
from aenv.bench.page.privacy import MAX_LENGTH, redact
from aenv.bench.page.render import MAX_CHARACTERS, render
from aenv.bench.report import Report
from aenv.bench.rows import MIN_SAMPLES, Row, Series
from aenv.bench.sizing import Need, Room
from aenv.cli import app
from aenv.config import GIB, MIB
from aenv.errors import HostError, InvalidRequest

KVM = Room(
    cpus=96, memory=360 * GIB, disk=900 * GIB, files=2**19, emulation=None, footprint=16 * MIB
)


def planned(vmm="firecracker 1.16.1", emulated=False):
    levels = {name: sweep.plan(9) for name, sweep in sweeps.SWEEPS.items()}
    return Report(vmm, emulated, "", facts={"CPUs": "96"}, sweeps=levels)


def finished(*arguments):
    """A report in which each level has all its samples: 1 ms, 2 ms and so on."""
    report = planned(*arguments)
    for level in report.levels:
        level.stopped_by, level.attempts = None, level.goal
        for series in level.times.values():
            series.samples.extend(range(1, level.goal + 1))
    for level in report.sweeps["create"]:
        level.readings |= {sweeps.SECONDS: [1, 3], sweeps.CLIENT_SECONDS: [0.1, 0.1]}
    for level in report.sweeps["density"]:
        added = 20 * level.size
        level.readings |= {sweeps.USED_MIB: [100 + added], sweeps.ADDED_MIB: [added]}
        level.readings |= {sweeps.ASLEEP: [level.size], sweeps.AWAKE_MIB: [30]}
    report.rows.append(Row("create", "ms", Series("aenv", [11]), Series("bare", [10]), at_most=1))
    return report


def flat(page):
    return re.sub(r" +", " ", page)


def test_a_percentile_needs_enough_samples_to_lie_below_the_maximum():
    assert MIN_SAMPLES == {50: 5, 95: 59, 99: 299}
    for percent, least in MIN_SAMPLES.items():
        assert Series("", [1] * (least - 1)).supported(percent) is None
        assert Series("", [1] * least).supported(percent) == 1
    assert Series("").supported(100) is None


def test_a_page_gives_each_level_the_percentiles_that_it_supports():
    page = flat(render(finished()))
    assert "| alone | reply | 100 | 0 | 1.0 ms | 50.5 ms | 95.0 ms | - | 100 ms |" in page
    assert "| 50 at once | reply | 500 | 0 | 1.0 ms | 250 ms | 475 ms | 495 ms | 500 ms |" in page
    assert "| 10 sandboxes | command's end | 10 | 0 | 1.0 ms | 5.5 ms | - | - | 10.0 ms |" in page
    assert "| fork of 100 | all first commands | 60 |" in page
    assert "| 10 at once | 2 | 5.00 | 10.0 ms |" in page
    assert "| 100 sandboxes | 100 | 2,100 MiB | 20.0 MiB |" in page
    assert "| create | 11 ms | 1 | bare: 10 ms | 1.10 | ≤ 1: MISSED |" in page
    assert "17 of 17 levels ran to their end." in page
    assert not re.search("(?i)emulat|incomplete|partly failed|## errors", page)


@pytest.mark.parametrize("vmm", ["qemu 10.0.2", "firecracker 1.16.1 in an outer VM"])
def test_emulation_is_labelled_at_the_top_and_on_every_table_and_plot(vmm):
    page = render(finished(vmm, True))
    title, warning, *_ = page.split("\n\n")
    assert title.endswith("(emulated)")
    assert "say nothing about KVM" in warning
    assert ("no real times" in warning) == ("outer VM" in vmm)
    ours = page[page.index("## Create") : page.index("## Method")]
    headings = re.findall(r"^(.*)\n\| -", ours, re.MULTILINE)
    figures = re.findall(r"```text\n(.*?)```", ours, re.DOTALL)
    headings += [plot for figure in figures for plot in figure.split("\n\n")]
    assert len(headings) > 15
    assert all("(emulated)" in each.splitlines()[0] for each in headings)


def test_the_outer_vm_counts_as_emulation(monkeypatch):
    monkeypatch.setenv("AENV_OUTER_VM", "1")
    assert host_facts.emulation_of("firecracker") == "an outer VM"


def test_others_figures_come_last_and_each_has_its_source():
    ours, theirs = render(finished()).split("## Other systems")
    assert "This run did not measure them" in theirs
    for name in "AgentENV", "E2B", "CubeSandbox":
        assert re.search(rf"^\[{name}\]: https://github.com/\S+/blob/\w{{40}}/", theirs, re.M)
    assert not re.search("AgentENV|CubeSandbox", ours)


def test_a_run_that_measured_nothing_says_so():
    report = planned()
    report.unfinished = "the run was interrupted by SIGINT"
    page = render(report)
    assert "**Incomplete: the run was interrupted by SIGINT.**" in page
    assert all(f"**{level.name}**" in page for level in report.levels)
    assert "Not run: **alone**, **10 at once**, **50 at once** (the run ended early)" in page
    assert "p50 |" not in page


async def test_a_failure_counts_for_the_spans_that_it_did_not_reach(autojump_clock):
    level = Level("some", 1, ("first", "second"), goal=3)
    with level.attempt() as end:
        end("first")
        end("second")
    with level.attempt() as end:
        end("first")
        raise OSError("broke")
    with level.attempt():
        await trio.sleep_forever()
    assert trio.current_time() == ATTEMPT_TIMEOUT
    assert [len(series.samples) for series in level.times.values()] == [2, 1]
    assert level.failed == {"first": 1, "second": 2}
    assert level.errors == {"OSError: broke": 1, "HostError: no answer in 300 s": 1}


async def test_a_warm_up_keeps_only_failures_and_an_interrupted_attempt_nothing():
    level = Level("some", 1, ("span",), goal=3, is_warming_up=True)
    with level.attempt() as end:
        end("span")
    with level.attempt():
        raise OSError("broke")
    level.is_warming_up = False
    with trio.move_on_after(0), level.attempt():
        await trio.sleep_forever()
    assert (level.attempts, level.times["span"].samples, level.failed) == (0, [], {"span": 1})


@pytest.mark.parametrize(
    ("attempts", "time_used", "wants_more"),
    [(59, 0.9, True), (60, 0.1, False), (5, 1.0, False), (4, 2.9, True), (1, 3.0, False)],
)
def test_a_level_ends_with_its_samples_or_its_time(attempts, time_used, wants_more):
    level = Level("some", 1, (), goal=60, attempts=attempts)
    assert sweeps.wants_more(level, time_used) == wants_more


@pytest.mark.parametrize(
    ("error", "remark", "status"),
    [(NotRun("no cgroup"), "no cgroup", 0), (OSError("broke"), "the sweep failed", 1)],
)
async def test_a_sweep_that_ends_early_keeps_its_finished_levels(error, remark, status):
    report = planned()

    async def run():
        report.sweeps["create"][0].stopped_by = None
        raise error

    await report.sweep("create", run)
    assert [level.stopped_by for level in report.sweeps["create"]] == [None, remark, remark]
    assert report.exit_status(check=False) == status


def test_errors_are_counted_at_the_top_and_grouped_below():
    report = finished()
    level = report.sweeps["fork"][0]
    level.errors.update({f"sandbox {letter * 19}1 ended": 2 for letter in "abc"})
    level.failed["reply"] = 6
    report.failures["pause"] = "OSError: broke"
    page = flat(render(report))
    assert "**Partly failed: 7 errors**" in page
    assert "| fork of 1 | reply | 60 | 6 |" in page
    assert " 6 in fork, fork of 1: sandbox <id> ended\n 1 in pause: OSError: broke\n" in page


def test_no_run_makes_a_page_too_long_for_an_issue():
    report = finished()
    report.rows *= 2000
    for level in report.levels:
        level.errors.update(f"error {number} " + "and so on " * 999 for number in range(5))
    page = render(report)
    assert MAX_CHARACTERS * 0.8 < len(page) <= MAX_CHARACTERS
    assert "more rows do not fit" in page
    assert "45 others" in page
    assert "## Other systems" in page


@pytest.mark.parametrize(
    ("message", "public"),
    [
        ("No such file: '/home/ann/aenv/x.log'", "No such file: '<path>'"),
        ("cannot read '/home/Ann Lee/x'", "cannot read <path>"),
        ("home=/srv/ann: full", "home=<path>: full"),
        ("for url 'http://10.1.2.3:80/a?key=b'", "for url '<url>'"),
        ("to 10.1.2.3:8000 or [fe80::1]", "to <address> or [<address>]"),
        ("from 2001:db8:0:1:2:3:4:5 at 09:15:02", "from <address> at 09:15:02"),
        ("key e2b_0123abc is wrong", "key <id> is wrong"),
        ("sandbox wczd9ymjj7b1e4pqu3e6 ended", "sandbox <id> ended"),
        ("on Rack7.corp.example: refused", "on <host>: refused"),
        ("a\n```\n\x1b[2J@all", "a ''' [2J@all"),
        ("SandboxNotFoundException: /dev/kvm: I/O error", None),
    ],
)
def test_an_error_identifies_nothing_and_stays_one_line(monkeypatch, message, public):
    monkeypatch.setattr(socket, "gethostname", lambda: "rack7.corp.example")
    assert redact(message) == (public or message)


def test_a_long_error_keeps_both_ends():
    text = redact("first " + "middle " * 999 + "last")
    assert (text[:5], text[-4:], len(text)) == ("first", "last", MAX_LENGTH + 3)


@pytest.mark.parametrize(
    ("milliseconds", "text"),
    [(0.04, "0.0 ms"), (9.96, "10.0 ms"), (99.97, "100 ms"), (999.7, "1.00 s"), (61e3, "61.0 s")],
)
def test_a_time_has_three_digits_at_most(milliseconds, text):
    assert plots.duration(milliseconds) == text


def test_a_bar_changes_its_shade_at_each_supported_percentile():
    rows = {"many": Series("", [20] * 60 + [30] * 39 + [40]), "few": Series("", [1, 10])}
    assert plots.percentile_bars(rows) == [
        f"many  {'█' * 20}{'▓' * 10}{'░' * 10} p50 20.0 ms, max 40.0 ms",
        f" few  {'░' * 10} max 10.0 ms",
    ]


def test_a_histogram_puts_each_time_over_its_decade():
    row, axis, labels = plots.histograms({"a": Series("", [10, 10, 100])})
    assert (row.index("█"), row.index("▄")) == (labels.index("10 ms"), labels.index("100 ms"))
    assert axis.index("┤") == labels.index("1 s")


@pytest.mark.parametrize(
    ("changes", "guests", "reason"),
    [
        ({}, 1000, None),
        ({"cpus": 2, "memory": 7 * GIB}, 100, None),
        ({"cpus": 2}, 300, "300 guests at once, and the limit for 2 CPUs is 100"),
        ({"cpus": 2, "emulation": "QEMU"}, 25, None),
        ({"cpus": 2, "emulation": "QEMU"}, 50, "50 emulated guests at once"),
        ({"cpus": 1, "emulation": "an outer VM"}, 25, "is 10"),
        ({"memory": 3 * GIB}, 25, None),
        ({"memory": 3 * GIB}, 50, "3.6 GiB of available memory, and there is 3.0 GiB"),
        ({"disk": 4 * GIB}, 100, "4.6 GiB of free disk space"),
        ({"files": 4096}, 300, "open files"),
    ],
)
def test_what_does_not_fit_has_a_reason(changes, guests, reason):
    shortage = KVM._replace(**changes).shortage(Need(guests))
    assert reason in shortage if reason else shortage is None


def test_a_container_on_a_large_host_gets_few_workers(tmp_path, monkeypatch):
    (own := tmp_path / "pod/container").mkdir(parents=True)
    (own / "cpu.max").write_text("max 100000\n")
    (own.parent / "cpu.max").write_text("850000 100000\n")
    monkeypatch.setattr(host_facts, "own_folders", lambda: {"": own})
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(200))
    assert KVM._replace(cpus=host_facts.usable_cpus()).workers == 2
    assert KVM._replace(memory=3 * GIB).workers == 3


def test_the_commit_says_whether_the_source_has_changed(tmp_path):
    def git(*arguments):
        author = "-c", "user.name=a", "-c", "user.email=a@a.test"
        return subprocess.check_output(["git", *author, *arguments], cwd=tmp_path, text=True)

    git("init", "--quiet")
    git("commit", "--allow-empty", "--message=first")
    (tmp_path / "report.md").touch()
    assert host_facts.find_commit(tmp_path) == git("rev-parse", "HEAD")[:12]
    (tmp_path / "aenv").touch()
    assert host_facts.find_commit(tmp_path).endswith(" with changes")


@pytest.fixture
def bench(monkeypatch):
    """Run `aenv bench`, with a function in place of the run. That is given `save_draft`."""
    monkeypatch.setenv("AENV_CONFIG", "/dev/null")

    def run(*options, instead=lambda _: pytest.fail("the run began")):
        monkeypatch.setattr(runner, "run_bench", lambda *arguments: instead(arguments[-1]))
        return CliRunner().invoke(app, ["bench", *map(str, options)], catch_exceptions=False)

    return run


@pytest.mark.parametrize("name", ["missing/page.md", ".", "fifo"])
def test_an_unwritable_file_is_refused_before_the_run(bench, tmp_path, name):
    os.mkfifo(tmp_path / "fifo")
    with pytest.raises(InvalidRequest, match="cannot write the report to"):
        bench("--report", tmp_path / name)


@pytest.mark.parametrize("others", [("--soak", 1), ("--against", "HEAD"), ("--json",)])
def test_flags_that_cannot_go_with_it_are_refused(bench, others):
    with pytest.raises(InvalidRequest, match=others[0]):
        bench("--report", "-", *others)


def test_a_run_that_cannot_begin_leaves_the_file_as_it_was(bench, tmp_path):
    def refuse(_):
        raise HostError("not root")

    (tmp_path / "old").write_text("an earlier page")
    for name in "old", "new":
        with pytest.raises(HostError):
            bench("--report", tmp_path / name, instead=refuse)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {
        "old": "an earlier page"
    }


def test_the_file_has_each_draft_and_then_the_page_and_the_json_every_sample(bench, tmp_path):
    (file := tmp_path / "page.md").write_text("an earlier and longer page" * 9999)

    def run(save_draft):
        save_draft(planned())
        assert file.read_text() == render(planned())
        return finished()

    result = bench("--report", file, "--json", instead=run)
    assert (result.exit_code, file.read_text()) == (0, render(finished()))
    alone = json.loads(result.stdout)["sweeps"]["create"][0]
    assert alone["spans"]["reply"] == {"ms": list(range(1, 101)), "failed": 0}
    assert bench("--report", file, "--check", instead=run).exit_code == 1


def test_standard_output_gets_only_the_final_page(bench, capfd):
    bench("--report", "-", instead=lambda save_draft: save_draft(planned()) or finished())
    assert capfd.readouterr().out == render(finished())


def test_a_page_that_cannot_be_written_is_printed(bench):
    result = bench("--report", "/dev/full", instead=lambda _: finished())
    assert result.exit_code == 1
    assert render(finished()) in result.stderr
