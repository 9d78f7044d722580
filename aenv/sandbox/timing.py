"""Where the time of one operation went. Whatever is not counted here is aenv's own."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import trio

Phase = Literal["vmm", "guest", "stall"]

# Work that nobody waits for begins this much later, so that a reply gets the CPUs first.
BACKGROUND_DELAY = 0.005


class Timing:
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
        """For a sandbox's log."""
        phases = {f"{phase}Ms": f"{spent * 1000:.2f}" for phase, spent in self.seconds.items()}
        return {"operation": operation, **phases}
