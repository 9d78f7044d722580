"""Routes for the logs and the metrics of sandboxes."""

import json
from collections import ChainMap
from typing import Literal, NotRequired, cast

from pydantic import Field
from typing_extensions import TypedDict

from aenv.api.control.access import READ
from aenv.api.control.operations import Query, Routes
from aenv.api.control.replies import timestamp
from aenv.api.control.services import Services
from aenv.errors import Conflict
from aenv.sandbox.event_log import MAX_LOG_ENTRIES, Level, LogEntry, Sample
from aenv.sandbox.sandbox import Sandbox
from aenv.teams import DEFAULT_TEAM

routes = Routes()

_LEVELS = ("debug", "info", "warn", "error")


class Metric(TypedDict):
    timestamp: str
    timestampUnix: int
    cpuCount: int
    cpuUsedPct: float
    memUsed: int
    memTotal: int
    memCache: int
    diskUsed: int
    diskTotal: int


class LatestMetric(Metric):
    # A node of an earlier release lacks these.
    memPrivate: NotRequired[int]
    memShared: NotRequired[int]
    memAsleep: NotRequired[int]


class LatestMetrics(TypedDict):
    sandboxes: dict[str, LatestMetric]


class HostMemory(TypedDict):
    asleep: bool
    held: bool
    memPrivate: int
    memShared: int
    memAsleep: int
    sleeps: int
    wakes: int
    sleepSeconds: float
    wakeSeconds: float


class Line(TypedDict):
    timestamp: str
    line: str


class Entry(TypedDict):
    timestamp: str
    level: Level
    message: str
    fields: dict[str, str]


class Logs(TypedDict):
    logs: list[Line]
    logEntries: list[Entry]


class LogPage(TypedDict):
    logs: list[Entry]


class Period(Query):
    start: int = Field(0, ge=0, description="Unix seconds.")
    end: int | None = Field(None, ge=0, description="Unix seconds.")


class SandboxIds(Query):
    sandbox_ids: str = Field(description="Separated by commas.")


class LogRange(Query):
    start: int = Field(0, ge=0, description="Unix milliseconds.")
    limit: int = Field(MAX_LOG_ENTRIES, ge=0)


class LogSearch(Query):
    cursor: int | None = Field(None, ge=0, description="Unix milliseconds.")
    limit: int = Field(MAX_LOG_ENTRIES, ge=0)
    direction: Literal["forward", "backward"] = "forward"
    level: Literal["debug", "info", "warn", "error"] = "debug"
    search: str = ""


@routes.route("GET", "/sandboxes/{sandbox_id}/metrics", READ, 200)
async def metrics(services: Services, sandbox_id: str, query: Period) -> list[Metric]:
    """Give the samples of a sandbox's load, oldest first."""
    sandbox = await services.manager.find(sandbox_id)
    if not sandbox.events.samples:
        await sandbox.measure()
    return [
        _metric(sample)
        for sample in sandbox.events.samples
        if query.start <= int(sample.time) and (query.end is None or int(sample.time) <= query.end)
    ]


@routes.route("GET", "/sandboxes/{sandbox_id}/memory", READ, 200)
async def memory(services: Services, sandbox_id: str) -> HostMemory:
    """Say where the host keeps a running sandbox's memory, without waking it."""
    machine = (await services.manager.find(sandbox_id)).machine
    if machine is None or (sleeper := machine.sleeper) is None:
        raise Conflict(f"sandbox {sandbox_id} is not running, so it takes no memory")
    use = await sleeper.measure()
    return HostMemory(
        asleep=sleeper.is_asleep,
        held=sleeper.held_since is not None,
        memPrivate=use.private,
        memShared=use.shared,
        memAsleep=use.asleep,
        sleeps=sleeper.sleeps,
        wakes=sleeper.wakes,
        sleepSeconds=round(sleeper.sleep_seconds, 4),
        wakeSeconds=round(sleeper.wake_seconds, 4),
    )


@routes.route("GET", "/sandboxes/metrics", READ, 200)
async def latest_metrics(services: Services, query: SandboxIds) -> LatestMetrics:
    """Give the newest sample of each running sandbox named."""
    answers, _ = await services.ask_all_for_team(
        "metrics", sandbox_ids=query.sandbox_ids.split(",")
    )
    return {"sandboxes": dict(ChainMap(*answers.values()))}


def register_peer_calls(services: Services) -> None:
    async def newest(sandbox_ids: list[str], team: str = DEFAULT_TEAM) -> dict[str, LatestMetric]:
        wanted = set(sandbox_ids)
        named = (each for each in services.manager.registry.running() if each.id in wanted)
        own = (each for each in named if each.record.settings.team == team)
        return {each.id: _latest(each) for each in own if each.events.samples}

    services.peers.provide("metrics", newest)


@routes.route("GET", "/sandboxes/{sandbox_id}/logs", READ, 200)
async def logs(services: Services, sandbox_id: str, query: LogRange) -> Logs:
    """Give what has happened to a sandbox, even one that has ended."""
    log = await services.manager.log_of(sandbox_id)
    entries = [_entry(each) for each in log if _milliseconds(each) >= query.start][: query.limit]
    return {"logs": list(map(_line, entries)), "logEntries": entries}


@routes.route("GET", "/v2/sandboxes/{sandbox_id}/logs", READ, 200)
async def search_logs(services: Services, sandbox_id: str, query: LogSearch) -> LogPage:
    """Search what has happened to a sandbox."""
    step = 1 if query.direction == "forward" else -1
    entries = [
        _entry(each)
        for each in (await services.manager.log_of(sandbox_id))[::step]
        if (query.cursor is None or (_milliseconds(each) - query.cursor) * step >= 0)
        and _LEVELS.index(each.level) >= _LEVELS.index(query.level)
        and query.search in each.message
    ]
    return {"logs": entries[: query.limit]}


def _milliseconds(entry: LogEntry) -> int:
    return round(entry.time * 1000)


def _entry(entry: LogEntry) -> Entry:
    return Entry(
        timestamp=timestamp(entry.time),
        level=entry.level,
        message=entry.message,
        fields=dict(entry.fields),
    )


def _line(entry: Entry) -> Line:
    """Give an entry as a line of JSON, which E2B's CLI parses and filters."""
    content = {"level": entry["level"], "logger": "lifecycle", "message": entry["message"]}
    return Line(timestamp=entry["timestamp"], line=json.dumps(entry["fields"] | content))


def _latest(sandbox: Sandbox) -> LatestMetric:
    latest = cast(LatestMetric, _metric(sandbox.events.samples[-1]))
    if sandbox.machine and sandbox.machine.sleeper:
        use = sandbox.machine.sleeper.pager.use
        latest.update({"memPrivate": use.private, "memShared": use.shared, "memAsleep": use.asleep})
    return latest


def _metric(sample: Sample) -> Metric:
    return {
        "timestamp": timestamp(int(sample.time)),
        "timestampUnix": int(sample.time),
        "cpuCount": sample.cpus,
        "cpuUsedPct": sample.cpu_percent,
        "memUsed": sample.memory_used,
        "memTotal": sample.memory_total,
        "memCache": sample.memory_cached,
        "diskUsed": sample.disk_used,
        "diskTotal": sample.disk_total,
    }
