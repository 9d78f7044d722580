"""Decides how long a guest has been idle, and how long it must be before it sleeps."""

IDLE_BELOW_CPUS = 0.1
# CPU seconds that an idle guest may take at once above that rate, for a timer or a load sample.
MAX_BURST = 0.3
MAX_PATIENCE = 64
LONG_SLEEP = 60.0  # One that lasts so long was worth its cost, however long the wait for it.


class Idleness:
    def __init__(self, sleep_after: float, now: float, cpu_seconds: float) -> None:
        self.since = now
        self.patience = 1  # Multiplies the wait, and grows while its sleeps are short.
        self._sleep_after = sleep_after
        self._burst = 0.0
        self._sampled_at, self._cpu_seconds = now, cpu_seconds

    def is_busy(self, now: float, cpu_seconds: float) -> bool:
        """Take a sample of the CPU time that its VMM has used."""
        allowed = (now - self._sampled_at) * IDLE_BELOW_CPUS
        burst = self._burst + cpu_seconds - self._cpu_seconds - allowed
        self._burst = min(max(burst, 0), MAX_BURST)
        self.skip(now, cpu_seconds)
        return burst > MAX_BURST

    def skip(self, now: float, cpu_seconds: float) -> None:
        """Leave out the CPU time since the last sample, which was not the guest's doing."""
        self._sampled_at, self._cpu_seconds = now, cpu_seconds

    def is_due(self, now: float, after: float) -> bool:
        return now - self.since >= after * self.patience

    def record_work(self, now: float) -> None:
        """A wait that would have been worth a sleep halves the patience."""
        if now - self.since >= 2 * self._sleep_after:
            self.patience = self.patience // 2 or 1
        self.since = now

    def record_sleep(self, began: float, ended: float) -> None:
        """A sleep that was shorter than the wait before it doubles the next wait."""
        is_short = ended - began < min(began - self.since, LONG_SLEEP)
        self.patience = (
            min(2 * self.patience, MAX_PATIENCE) if is_short else self.patience // 2 or 1
        )
        self.since = ended
