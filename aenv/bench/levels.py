"""One level of a sweep, such as 10 creates at once: its times, and every attempt that failed."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from aenv.bench.rows import Series
from aenv.errors import HostError
from aenv.tasks import first_of, time_limit

ATTEMPT_TIMEOUT = 300.0
UNFINISHED = "the run ended early"


@dataclass
class Level:
    name: str
    size: int  # How many sandboxes it starts at once.
    spans: tuple[str, ...]  # What an attempt times, each from its start.
    goal: int  # How many attempts it makes, if there is time.
    stopped_by: str | None = UNFINISHED  # Why it did not run, or not to its end.
    activity: str | None = None  # What it is doing, while it runs.
    is_warming_up: bool = False  # If so, only failures are kept.
    attempts: int = 0
    times: dict[str, Series] = field(init=False)
    failed: Counter[str] = field(default_factory=Counter)  # Attempts, by each span that they lack.
    errors: Counter[str] = field(default_factory=Counter)
    readings: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))

    def __post_init__(self) -> None:
        self.times = {span: Series(span) for span in self.spans}

    @property
    def has_results(self) -> bool:
        return bool(self.attempts or self.errors or self.readings)

    @contextmanager
    def attempt(self) -> Iterator[Callable[[str], None]]:
        """Yield a function that ends a span. An error in the body is counted, and not raised."""
        ended, start = dict[str, float](), time.perf_counter()

        def end(span: str) -> None:
            ended[span] = (time.perf_counter() - start) * 1000

        with self.counting_errors():
            yield end
        self.failed.update(span for span in self.spans if span not in ended)
        if not self.is_warming_up:
            self.attempts += 1
            for span, milliseconds in ended.items():
                self.times[span].samples.append(milliseconds)

    @contextmanager
    def counting_errors(self, prefix: str = "") -> Iterator[None]:
        try:
            with time_limit(ATTEMPT_TIMEOUT, HostError(f"no answer in {ATTEMPT_TIMEOUT:.0f} s")):
                yield
        except Exception as error:  # Whatever went wrong, the report must show it.
            self.record(error, prefix)

    def record(self, error: Exception, prefix: str = "") -> None:
        self.errors[prefix + describe_error(error)] += 1

    def as_json(self) -> dict[str, object]:
        return {
            "name": self.name,
            "size": self.size,
            "stopped_by": self.stopped_by,
            "spans": {
                span: {"ms": series.samples, "failed": self.failed[span]}
                for span, series in self.times.items()
            },
            "readings": self.readings,
            "errors": self.errors,
        }


def describe_error(error: Exception) -> str:
    cause = first_of(error) if isinstance(error, ExceptionGroup) else error
    return f"{type(cause).__name__}: {cause}"
