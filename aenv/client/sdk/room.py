"""Waits until the nodes, and the team's quota, have room for more sandboxes."""

import math
import random
import threading
import time
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import httpx
from e2b import InvalidArgumentException, RateLimitException, SandboxException

from aenv.client.api import Json
from aenv.client.sdk import calls
from aenv.client.sdk.transport import Api, Call, status_of

DEFAULT_WAIT = 600.0
FIRST_DELAY, MAX_DELAY = 0.5, 15.0
KEEP_ALIVE = 120  # Seconds that the source has left, at least, after each refusal.

T = TypeVar("T")

_random = random.SystemRandom()  # Trainers seed the global one alike in all their processes.


class Limit(NamedTuple):
    """What one limit allows, counted in sandboxes of the source's size."""

    name: str
    most: int
    free: float = math.inf


class RoomWaiter:
    """Repeats attempts that got a 429, for `wait` seconds in all."""

    def __init__(self, api: Api, source_id: str, wait: float, is_closed: threading.Event) -> None:
        if not wait >= 0:
            raise InvalidArgumentException(f"wait must be 0 or more seconds, not {wait!r}")
        self._api = api
        self._source_id = source_id
        self._wait = wait
        self._deadline = time.monotonic() + wait
        self._is_closed = is_closed

    def retry(self, attempt: Callable[[], T], count: int) -> T:
        """Return what `attempt` gives. It needs room for `count`, and holds none if refused."""
        delay, may_fit = FIRST_DELAY, True
        while True:
            if may_fit:
                try:
                    return attempt()
                except RateLimitException as error:
                    refusal = error
                self._check_limits(count)
            # Random delays part two groups that have refused each other.
            pause = min(_random.uniform(delay / 2, delay), self._deadline - time.monotonic())
            if pause <= 0 or self._is_closed.wait(pause):
                refusal.args = (f"no room for {count} more after {self._wait:g} s: {refusal}",)
                raise refusal
            delay, may_fit = min(2 * delay, MAX_DELAY), self._check_limits(count)

    def _check_limits(self, count: int) -> bool:
        """Say whether that many could fit now. Raise if they never can."""
        source = self._api.send(calls.describe(self._source_id))
        is_running = source["state"] == "running"
        if is_running:
            refresh = calls.on_sandbox("POST", self._source_id, "/refreshes", duration=KEEP_ALIVE)
            self._api.send(refresh)
        limits = self._quotas(source) + self._capacity()
        for limit in limits:
            if count + is_running > limit.most:
                beside = f" beside sandbox {self._source_id}" if is_running else ""
                raise InvalidArgumentException(
                    f"{count} more can never fit{beside}: {limit.name} allows {limit.most} in all"
                )
        return all(count <= limit.free for limit in limits)

    def _quotas(self, source: Json) -> list[Limit]:
        teams = self._api.send(Call("GET", "/teams", httpx.Response.json))
        team = max(teams, key=lambda each: each["isDefault"])  # The administrator sees them all.
        needs = (
            ("maxSandboxes", "sandboxes", 1),
            ("maxCPUs", "cpus", source["cpuCount"]),
            ("maxMemoryMB", "memoryMB", source["memoryMB"]),
        )
        return [
            Limit(
                f"the quota {quota} of team {team['name']}",
                team[quota] // need,
                (team[quota] - team["usage"][usage]) // need,
            )
            for quota, usage, need in needs
            if team[quota] is not None
        ]

    def _capacity(self) -> list[Limit]:
        try:
            reply = self._api.send(Call("GET", "/nodes", lambda reply: reply))
        except SandboxException as error:
            if status_of(error) != 403:  # A team's key may not see the nodes.
                raise
            return []
        if "X-Unreachable-Nodes" in reply.headers:
            return []
        most = sum(node["maxSandboxes"] for node in reply.json())
        return [Limit("the nodes' max_sandboxes", most)]
