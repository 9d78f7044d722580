"""Starts a node and the bare VMM in namespaces of their own, and runs sweeps and scenarios."""

import logging
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from typing import NoReturn

import psutil
import trio

from aenv.bench import host_facts
from aenv.bench.baseline import BareSnapshot, BareVmm
from aenv.bench.catalog import SCENARIOS
from aenv.bench.context import FULL_ROUNDS, BenchContext, NotRun
from aenv.bench.levels import UNFINISHED, describe_error
from aenv.bench.node import BenchNode, run_node
from aenv.bench.release import Release, install_release
from aenv.bench.report import Report
from aenv.bench.rows import Row, compare
from aenv.bench.sizing import Need, Room
from aenv.bench.sweeps import SWEEPS
from aenv.bench.waiting import in_turns
from aenv.config import GIB, MIB, Config
from aenv.errors import HostError, InvalidRequest
from aenv.sandbox.host import Host, open_host
from aenv.tasks import gather, race
from aenv.vm import linux
from aenv.vm.isolation.child_processes import enter_private_mounts

LOG_TAIL_LINES = 20
PROGRESS_INTERVAL = 20.0
OURS = "ours"
SET_UP = Need(guests=1, memory=256 * MIB, disk=2 * GIB)  # The node, and both templates.

SaveDraft = Callable[[Report], None]

log = logging.getLogger(__name__)


def run_bench(
    config: Config,
    only: Sequence[str],
    rounds: int,
    ref: str | None,
    save_draft: SaveDraft | None = None,
) -> Report:
    """Run scenarios. With `save_draft` the run is for a page: it has sweeps, and fits the host."""
    if unknown := set(only) - set(SCENARIOS):
        raise InvalidRequest(f"no scenario {min(unknown)!r}; there are {', '.join(SCENARIOS)}")
    names = list(dict.fromkeys(only or (SWEEPS if save_draft else SCENARIOS)))
    against = install_release(ref) if ref else None
    enter_own_namespaces()
    return trio.run(_run, config, partial(_Run, names, rounds, against, save_draft))


def enter_own_namespaces() -> None:
    """Leave only loopback, and drop the variables that would lead a client elsewhere."""
    for name in [x for x in os.environ if x.startswith("E2B_") or x.lower().endswith("_proxy")]:
        del os.environ[name]
    enter_private_mounts()
    linux.unshare("net")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)


async def _run(config: Config, new_run: Callable[[Config, Host], "_Run"]) -> Report:
    endings = signal.SIGINT, signal.SIGTERM, signal.SIGHUP
    endings_heard = [x for x in endings if signal.getsignal(x) != signal.SIG_IGN]  # As by nohup.
    run = None
    with trio.open_signal_receiver(*endings_heard) as signals:
        try:
            with _work_folder(config) as folder:
                unset = dict.fromkeys(["store", "cluster", "max_disk_rate", "max_network_rate"])
                config = config.model_copy(update={"home": Path(folder), **unset})
                async with open_host(config, bounded=False) as host:
                    run = new_run(config, host)
                    await race(run.run, run.show_progress, partial(run.stop_at, signals, endings))
        except Exception as error:
            if run is None:  # There is nothing to report, and the error says what to fix.
                raise
            log.exception("the run failed")
            run.report.failures["run"] = describe_error(error)
            run.report.unfinished = run.report.unfinished and "the run failed"
    assert run is not None
    return run.report


def _work_folder(config: Config) -> "tempfile.TemporaryDirectory[str]":
    """Make it beside the assets, so on the kind of disk that a node's home is on."""
    try:
        return tempfile.TemporaryDirectory(prefix="bench-", dir=config.assets.parent)
    except OSError as error:
        fix = "; run `aenv setup`" * isinstance(error, FileNotFoundError)
        raise HostError(f"cannot work in {config.assets.parent}: {error.strerror}{fix}") from None


class _Run:
    _bare_base: BareSnapshot

    def __init__(
        self,
        names: Sequence[str],
        rounds: int,
        against: Release | None,
        save_draft: SaveDraft | None,
        config: Config,
        host: Host,
    ) -> None:
        self._names, self._rounds, self._against = names, rounds, against
        self._save_draft, self._config, self._host = save_draft, config, host
        self._bare = BareVmm(host.driver, host.slots, config.home / "plain", host.assets.tools)
        self._nodes: dict[str, BenchNode] = {}
        self._running_nodes = AsyncExitStack()
        self._step, self._began = "booting", time.monotonic()
        emulation = host_facts.emulation_of(host.driver.name)
        vmm = f"{host.driver.name} {host.driver.version}"
        vmm += f" in {emulation}" * (emulation == "an outer VM")
        self.report = Report(vmm, bool(emulation), host_facts.describe_hardware())
        self.report.not_run = dict.fromkeys(names, UNFINISHED)
        self.report.unfinished = "the run is still going, or was killed"
        if save_draft:
            self._plan_page()
        self._environment = node_environment(self._config, host.driver.name)

    async def run(self) -> None:
        steps = [(f"the sweep {x}", partial(self._sweep, x)) for x in self.report.sweeps]
        steps += [(f"the scenario {x}", partial(self._measure, x)) for x in self._names]
        log.info("booting the node's template and the bare VMM's")
        async with self._running_nodes:
            await trio.Path(self._config.home / "plain").mkdir()
            size = self._config.base_cpus, self._config.base_memory
            self._bare_base = await self._bare.make_template(self._host.assets.base, *size)
            await self._context(OURS, self._environment)
            for number, (title, step) in enumerate(steps, 1):
                self._step = f"step {number} of {len(steps)}, {title}"
                if self._save_draft:
                    self._save_draft(self.report)
                if not await step():  # Whatever it left running ends with the node.
                    await trio.to_thread.run_sync(_print_log_tails, self._config.home)
                    await self._running_nodes.aclose()
                    self._nodes.clear()
        self.report.unfinished = None

    async def show_progress(self) -> NoReturn:
        while True:
            await trio.sleep(PROGRESS_INTERVAL)
            minutes, seconds = divmod(round(time.monotonic() - self._began), 60)
            detail = "".join(f": {x.name}, {x.activity}" for x in self.report.levels if x.activity)
            log.info("[%d:%02d] %s%s", minutes, seconds, self._step, detail)

    async def stop_at(self, signals: AsyncIterator[int], all_of_them: Sequence[int]) -> None:
        self.report.signal = number = await anext(signals)
        self.report.unfinished = f"the run was interrupted by {signal.Signals(number).name}"
        for each in all_of_them:  # Another would cut the clean-up short, and lose the results.
            signal.signal(each, signal.SIG_IGN)
        log.warning("interrupted: cleaning up")

    def _plan_page(self) -> None:
        config, report, room = self._config, self.report, Room.of(self._host, self._config.home)
        if shortage := room.shortage(SET_UP):
            raise HostError(f"this host has no room for the benchmark: {shortage}")
        if config.workers is None:
            workers = min(config.worker_count, room.workers)
            self._config = config = config.model_copy(update={"workers": workers})
        options = [f" --only {name}" for name in self._names if self._names != list(SWEEPS)]
        options += [f" --rounds {self._rounds}"] * (self._rounds != FULL_ROUNDS)
        report.facts = {
            **host_facts.describe_host(self._host, config.home),
            **host_facts.describe_software(self._host, config),
            "Command": f"aenv bench --report FILE{''.join(options)}",
            "Date": time.strftime("%Y-%m-%d", time.gmtime()),
        }
        report.busy_share = psutil.cpu_percent(interval=1) / 100
        report.sweeps = {x: SWEEPS[x].plan(self._rounds) for x in SWEEPS if x in self._names}

    async def _context(self, side: str, environment: Mapping[str, str]) -> BenchContext:
        if side not in self._nodes:
            await trio.Path(folder := self._config.home / side).mkdir(exist_ok=True)
            start = run_node(folder / "node", environment)
            self._nodes[side] = await self._running_nodes.enter_async_context(start)
        parts = self._nodes[side], self._bare, self._bare_base
        return BenchContext(*parts, self._rounds, environment, self._host, self._against)

    async def _sweep(self, name: str) -> bool:
        async def run() -> None:
            bench = await self._context(OURS, self._environment)
            await SWEEPS[name].run(bench, self.report.sweeps[name])

        return await self.report.sweep(name, run)

    async def _measure(self, name: str) -> bool:
        scenario, other = SCENARIOS[name], self._against

        async def run_on(side: str, environment: Mapping[str, str]) -> list[Row]:
            bench = await self._context(side, environment)
            need = scenario.need._replace(guests=bench.scaled(scenario.need.guests))
            if self._save_draft and (shortage := bench.room().shortage(need)):
                raise NotRun(shortage)
            return await scenario.run(bench)

        async def run() -> list[Row]:
            run_ours = partial(run_on, OURS, self._environment)
            if not other or scenario.against == "once":
                return await run_ours()
            runs = run_ours, partial(run_on, other.commit, other.environment(self._environment))
            take_turns = scenario.against == "in turns"
            ours, theirs = await (in_turns(runs) if take_turns else gather(runs, limit=1))
            return ours + compare(ours, theirs, other.commit)

        await self.report.measure(name, run)
        return name not in self.report.failures


def _print_log_tails(folder: Path) -> None:
    """Print the end of each log before it is deleted. Only they say why a sandbox ended."""
    for path in sorted(folder.rglob("*.log")):
        lines = path.read_text(errors="replace").splitlines()[-LOG_TAIL_LINES:]
        log.error("%s ends:\n%s", path.relative_to(folder), "\n".join(lines))


def node_environment(config: Config, vmm: str) -> dict[str, str]:
    """A node's environment: the operator's VM settings, but never their store, address or TLS."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("AENV_")}
    if "AENV_FIRECRACKER" in os.environ:
        kept["AENV_FIRECRACKER"] = os.environ["AENV_FIRECRACKER"]
    return kept | {
        "AENV_CONFIG": os.devnull,
        "AENV_ASSETS": str(config.assets),
        "AENV_VMM": vmm,
        "AENV_WORKERS": str(config.worker_count),
        "AENV_BASE_CPUS": str(config.base_cpus),
        "AENV_BASE_MEMORY": f"{config.base_memory}B",
    }
