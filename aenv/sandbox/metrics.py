"""The node's counters and timings, which `GET /metrics` publishes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, get_args

import trio
from prometheus_client import CollectorRegistry, Counter, Histogram, disable_created_metrics

from aenv.storage.records import EndReason

Phase = Literal["vmm", "guest", "stall"]

BUCKETS = 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120


class Timing:
    """Where the time of one operation went. Time that is not counted here is aenv's own."""

    def __init__(self) -> None:
        self.seconds: dict[Phase, float] = {"vmm": 0.0, "guest": 0.0}

    @contextmanager
    def of(self, phase: Phase) -> Iterator[None]:
        start = trio.current_time()
        try:
            yield
        finally:
            self.seconds[phase] = self.seconds.get(phase, 0.0) + trio.current_time() - start

    def fields(self, operation: str) -> dict[str, str]:
        """Format the times for a sandbox's log."""
        phases = {f"{phase}Ms": f"{spent * 1000:.2f}" for phase, spent in self.seconds.items()}
        return {"operation": operation, **phases}


class SleepMetrics:
    def __init__(self) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = registry = CollectorRegistry()
        self.sleeps = Histogram(
            *("aenv_sleep_seconds", "Time to move a guest's memory to disk.", ["result"]),
            registry=registry,
            buckets=BUCKETS,
        )
        for result in "asleep", "interrupted", "failed":
            self.sleeps.labels(result)
        self.time_asleep = Histogram(
            *("aenv_time_asleep_seconds", "How long a sleep lasted, when it ended."),
            registry=registry,
            buckets=(1, 2.5, 5, 10, 30, 60, 120, 300, 1800),
        )
        self.written = self._counter("sleep_written_bytes", "Guests' memory written to disk.")
        self.wakes = self._counter("wakes", "Sleeping guests that had work again.")
        self.holds = self._counter("memory_holds", "Guests made to stand still for lack of memory.")

    def _counter(self, name: str, meaning: str) -> Counter:
        return Counter(f"aenv_{name}", meaning, registry=self.registry)


class Metrics:
    def __init__(self) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = CollectorRegistry()
        self.requests = self._histogram(
            "request", "Time to answer a control request.", "route", "status"
        )
        self.endings = Counter(
            "aenv_sandboxes_ended", "Sandboxes that ended.", ["reason"], registry=self.registry
        )
        for reason in get_args(EndReason):  # Or the first of each would show as no increase.
            self.endings.labels(reason)
        self._operations = self._histogram(
            "operation", "Time of a start, resume, pause or capture.", "operation", "phase"
        )

    def observe(self, operation: str, timing: Timing, total: float) -> None:
        for phase, seconds in (*timing.seconds.items(), ("total", total)):
            self._operations.labels(operation, phase).observe(seconds)

    def _histogram(self, name: str, meaning: str, *labels: str) -> Histogram:
        name = f"aenv_{name}_seconds"
        return Histogram(name, meaning, labels, registry=self.registry, buckets=BUCKETS)
