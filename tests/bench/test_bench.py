"""The benchmark's arithmetic and targets. Nothing here runs a guest or depends on a clock."""

import json
import logging
from contextlib import nullcontext
from datetime import datetime
from functools import partial
from itertools import chain, count, pairwise, repeat
from unittest.mock import AsyncMock, Mock

import pytest
import trio
from typer.testing import CliRunner

from aenv.bench import context, runner
from aenv.bench.breakdown import Clocks, split
from aenv.bench.catalog import SCENARIOS
from aenv.bench.cgroup import MemoryCgroup
from aenv.bench.context import BenchContext, NotRun
from aenv.bench.health_probe import INTERVAL_MS
from aenv.bench.node import Timing
from aenv.bench.probes import waits
from aenv.bench.report import Report
from aenv.bench.rows import Breakdown, Row, Series, markdown
from aenv.bench.scenarios import memory
from aenv.bench.scenarios.capture import allowance
from aenv.bench.waiting import in_turns, read_when_stable, wait_until_idle
from aenv.cli import app
from aenv.config import MIB


def series(*samples):
    return Series("some", list(samples))


MET = Row("quick", "ms", series(9), series(10), at_most=1)
MISSED = Row("slow", "ms", series(11), series(10), at_most=1)
UNBOUNDED = Row("told", "ms", series(1000), series(1))


def test_percentiles():
    hundred = series(*range(100, 0, -1))
    assert (hundred.p50, hundred.p95) == (50.5, 95)
    assert series(3, 1, 2).p95 == 3


@pytest.mark.parametrize(
    ("row", "figure", "met"),
    [
        (Row("", "ms", series(1, 5, 900), series(4, 4, 4), at_most=1.25), 1.25, True),
        (Row("", "ms", series(5.004), series(4), at_most=1.25), 1.251, False),
        (Row("", "MiB", series(7, 9), at_most=8), 8, True),
        (Row("", "count", series(0), at_most=0), 0, True),
        (Row("", "count", series(1), at_most=0), 1, False),
        (Row("", "MiB", series(120), series(10), at_least=12), 12, True),
        (Row("", "MiB", series(119), series(10), at_least=12), 11.9, False),
        (UNBOUNDED, 1000, None),
    ],
)
def test_a_target_bounds_the_medians(row, figure, met):
    assert (row.figure, row.met) == (pytest.approx(figure), met)
    assert ("MISSED" in markdown([row])) == (met is False)


def test_dirtied_memory_is_allowed_idle_and_one_and_a_half_copies():
    assert allowance(series(10, 20), series(100, 200)).samples == [160, 320]


def test_aenv_is_charged_for_its_block_server_even_while_the_node_waits():
    call, command = Clocks(wall=100, node=9, block_server=20), Clocks(200, 3, 5)
    own, vmm, guest = split(call, command, Timing(datetime.min, vmm=30, guest=60, stall=0))
    assert (own, vmm, guest) == (10 + 20 + 3 + 5, 30, 60 + 192)


def test_waits_that_exceed_the_call_earn_aenv_nothing():
    own, _, _ = split(Clocks(10, 0, 4), Clocks(0, 0, 0), Timing(datetime.min, 8, 8, 0))
    assert own == 4


def test_a_slow_reply_counts_for_every_probe_that_it_held_up():
    assert waits(2, INTERVAL_MS) == [2]
    assert waits(35, INTERVAL_MS) == [35, 25, 15, 5]
    assert series(*[1] * 50, *waits(500, INTERVAL_MS)).p95 > 400


@pytest.mark.parametrize(("rounds", "expected"), [(1, 22), (3, 66), (9, 200), (90, 200)])
def test_few_rounds_shrink_a_count_and_many_leave_it(rounds, expected):
    assert BenchContext(None, None, None, rounds, {}, None).scaled(200) == expected


async def test_releases_take_turns_at_each_measurement(autojump_clock):
    spans = []

    async def scenario(name):
        for _ in range(3):
            await wait_until_idle()
            began = trio.current_time()
            await trio.sleep(100)
            spans.append((name, began, trio.current_time()))
        return name

    assert await in_turns([partial(scenario, "a"), partial(scenario, "b")]) == ["a", "b"]
    assert "".join(name for name, _, _ in spans) in ("ababab", "bababa")
    assert all(earlier[2] <= later[1] for earlier, later in pairwise(spans))


async def test_a_figure_is_read_only_once_it_is_stable(autojump_clock):
    readings = chain([900, 900, 900, 600], repeat(300))
    assert await read_when_stable(lambda: next(readings), stable_for=10, timeout=60) == 300
    assert trio.current_time() == 18


async def test_a_figure_that_is_never_stable_is_read_at_the_timeout(autojump_clock):
    readings = count(1)
    await read_when_stable(lambda: next(readings), stable_for=10, timeout=61)
    assert trio.current_time() == 61


@pytest.mark.parametrize(
    "files",
    [
        {"usage_in_bytes": 7 * MIB, "stat": f"cache 0\ntotal_cache {2 * MIB}"},
        {"usage_in_bytes": MIB, "memsw.usage_in_bytes": 7 * MIB, "stat": f"total_cache {2 * MIB}"},
        {"current": 6 * MIB, "swap.current": MIB, "stat": f"anon 0\nfile {2 * MIB}"},
    ],
)
def test_both_kinds_of_cgroup_count_swap(tmp_path, files):
    for name, content in files.items():
        (tmp_path / f"memory.{name}").write_text(f"{content}\n")
    assert (MemoryCgroup(tmp_path).used_mib(), MemoryCgroup(tmp_path).page_cache_mib()) == (7, 2)


@pytest.mark.parametrize("name", ["idle", "page-cache", "density"])
async def test_rows_of_sharing_come_from_guests_that_do_not_sleep(name, tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "memory_cgroup", lambda: nullcontext(Mock()))
    monkeypatch.setattr(context, "run_node", run_node := Mock(side_effect=NotRun))
    node = AsyncMock(home=tmp_path / "node", sandbox=lambda: nullcontext(Mock()))
    with pytest.raises(NotRun):
        await SCENARIOS[name].run(BenchContext(node, None, None, 1, {}, None))
    _, environment, _ = run_node.call_args.args
    assert environment["AENV_SLEEP_AFTER"] == "0s"


async def test_a_failed_scenario_costs_no_other_its_rows(caplog):
    async def works():
        return [MET]

    async def raises():
        raise OSError("no room")

    async def measures_nothing():
        return [Row("empty", "ms", series())]

    report = Report("vmm", True, "hardware")
    with caplog.at_level(logging.INFO, "aenv.bench"):
        for scenario in works, raises, measures_nothing, works:
            await report.measure(scenario.__name__, scenario)
    assert report.rows == [MET, MET]
    assert list(report.failures) == ["raises", "measures_nothing"]
    assert "The scenario raises FAILED: OSError: no room" in report.as_text()
    assert caplog.text.index(MET.name) < caplog.text.index("measuring: raises")


@pytest.fixture
def bench(monkeypatch):
    """Run `aenv bench` on a prepared report."""
    monkeypatch.setenv("AENV_CONFIG", "/dev/null")

    def run(rows, *options, **failures):
        report = Report("vmm", True, "hardware", rows, failures)
        monkeypatch.setattr(runner, "run_bench", lambda *_: report)
        return CliRunner().invoke(app, ["bench", *options])

    return run


@pytest.mark.parametrize(
    ("rows", "options", "failures", "status"),
    [
        ([MET, UNBOUNDED], ["--check"], {}, 0),
        ([MET, MISSED], ["--check"], {}, 1),
        ([MET, MISSED], ["--check", "--json"], {}, 1),
        ([MET, MISSED], [], {}, 0),
        ([MET], ["--check"], {"fork": "broke"}, 1),
        ([MET], [], {"fork": "broke"}, 1),
    ],
)
def test_exit_status(bench, rows, options, failures, status):
    result = bench(rows, *options, **failures)
    assert result.exit_code == status
    assert all(row.name in result.stdout for row in rows)


def test_the_breakdown_is_a_second_table_and_part_of_the_json(bench):
    parts = Breakdown(series(1), series(2), series(3))
    rows = [Row("create", "ms", series(6), series(12), at_most=1, breakdown=parts), MISSED]
    assert "| create | 6 ms | 1 ms | 2 ms | 3 ms |" in " ".join(bench(rows).stdout.split())
    create, slow = json.loads(bench(rows, "--json").stdout)["rows"]
    medians = {name: part["p50"] for name, part in create["breakdown"].items()}
    assert medians == {"aenv": 1, "vmm": 2, "guest": 3}
    assert (create["ratio"], create["met"]) == (0.5, True)
    assert (slow["met"], slow["breakdown"]) == (False, None)
