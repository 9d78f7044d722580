"""A sandbox that lives for as long as this process keeps it, and a few minutes more at most."""

import random
import threading
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import NamedTuple

from aenv.client.api import CONNECT_TIMEOUT, ApiError, connect
from aenv.client.envd import Guest
from aenv.client.threads import in_background
from aenv.errors import AenvError
from aenv.integrations.harbor.threads import Cancellation

LEASE, RENEW_INTERVAL = 300, 30
RETRY_DELAY = 2.0


class Egress(NamedTuple):
    is_open: bool = True
    allowed: Sequence[str] = ()  # Domains, addresses and networks, if it is not open.


class LeasedSandbox:
    def __init__(
        self,
        origin: str,
        labels: Mapping[str, str],
        env: Mapping[str, str],
        egress: Egress,
        cancellation: Cancellation,
    ) -> None:
        """Start it from a template or a snapshot, once a node has room."""
        body = {
            "templateID": origin,
            "timeout": LEASE,
            "autoPause": False,
            "metadata": labels,
            "envVars": env,
            "allowInternetAccess": egress.is_open,
            "network": {"allowOut": egress.allowed, "allowPublicTraffic": False},
        }
        with ExitStack() as exits:
            self._client = exits.enter_context(connect())
            while True:
                try:
                    reply = self._client.call("POST", "/v2/sandboxes", json=body)
                    break
                except ApiError as error:
                    if error.status != 429:
                        raise
                cancellation.sleep(RETRY_DELAY * random.uniform(0.5, 1.5))
            self._exits = exits.pop_all()
        self.id: str = reply["sandboxID"]
        self.guest = Guest(self._client, reply)
        self._path = f"/sandboxes/{self.id}"
        self._released = threading.Event()
        in_background(self._renew)

    def set_egress(self, egress: Egress) -> None:
        body = {"allowInternetAccess": egress.is_open, "allowOut": egress.allowed}
        self._client.call("PUT", f"{self._path}/network", json=body)

    def pause(self, retention: int | None) -> str:
        """Leave it paused for so many seconds, or for ever. Returns the id of its snapshot."""
        call, kept = self._client.call, {"pausedRetentionSeconds": retention}
        call("PUT", f"{self._path}/paused-retention", json=kept)
        call("POST", f"{self._path}/pause", json={"durability": "committed"})
        snapshot_id: str = call("GET", self._path)["lastSnapshotID"]
        self._release()
        return snapshot_id

    def kill(self) -> None:
        try:
            self._client.call("DELETE", self._path)
        except ApiError as error:
            if error.status != 404:
                raise
        finally:
            self._release()

    def _release(self) -> None:
        self._released.set()
        self._exits.close()

    def _renew(self) -> None:
        while not self._released.wait(RENEW_INTERVAL):
            with suppress(AenvError):  # The next one may get through in time.
                path, body = f"{self._path}/refreshes", {"duration": LEASE}
                self._client.call("POST", path, json=body, timeout=CONNECT_TIMEOUT)
