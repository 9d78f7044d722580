"""Makes Trio run its tasks in an order that follows a seed."""

import trio


def schedule_by(monkeypatch, generator):
    """Trio shuffles its tasks, and has these two hooks for those who need that repeatable."""
    monkeypatch.setattr(trio._core._run, "_ALLOW_DETERMINISTIC_SCHEDULING", True)
    monkeypatch.setattr(trio._core._run, "_r", generator)
