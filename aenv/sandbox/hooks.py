"""The operator's extension, which is told over HTTP when a sandbox's machine starts and stops."""

import json
import logging
import os
import ssl
from collections.abc import Callable
from typing import Literal

from aenv.config import Config
from aenv.errors import Unavailable
from aenv.ids import new_id
from aenv.logs import current_request
from aenv.storage.records import SandboxRecord
from aenv.tasks import time_limit

QUOTED_OF_A_REFUSAL = 500

Cause = Literal["start", "resume", "rollback"]

log = logging.getLogger(__name__)


class HookClient:
    def __init__(self, config: Config) -> None:
        self._url = config.hook_url
        self._timeout = config.hook_timeout
        self._tls = ssl.create_default_context() if self._url else None

    async def tell(self, event: str, record: SandboxRecord, **machine: str) -> None:
        """Raises `Unavailable` unless it agrees. The URL may hold a password: never name it."""
        if self._url is None or self._tls is None:
            return
        import httpx  # A node without hooks never loads it.

        body = {"event": event, "requestID": current_request(), **_describe(record), **machine}
        failed = f"the {event} hook failed"
        try:
            with time_limit(
                self._timeout, Unavailable(f"{failed}: no answer in {self._timeout} s")
            ):
                async with (
                    httpx.AsyncClient(verify=self._tls, trust_env=False, timeout=None) as client,
                    client.stream("POST", self._url, json=body) as reply,
                ):
                    if reply.is_success:
                        return
                    said = await anext(reply.aiter_raw(), b"")
        except (httpx.HTTPError, httpx.InvalidURL, OSError) as error:
            raise Unavailable(f"{failed}: {error!r} (hook_url)") from None
        reason = said[:QUOTED_OF_A_REFUSAL].decode(errors="replace").strip()
        raise Unavailable(f"{failed} with {reply.status_code}: {reason}".rstrip(": "))


class Hooks:
    """Those of one machine of one sandbox."""

    def __init__(
        self, extension: HookClient, cause: Cause, record: Callable[[], SandboxRecord]
    ) -> None:
        self._extension = extension
        self._cause = cause
        self.is_ready = False
        self._record = record
        self._machine = {"machineID": new_id()}

    async def start(self, namespace: int) -> None:
        self._machine["networkNamespace"] = f"/proc/{os.getpid()}/fd/{namespace}"
        await self._extension.tell(self._cause, self._record(), **self._machine)

    async def update(self, proposed: SandboxRecord) -> None:
        await self._extension.tell("update", proposed, **self._machine)

    async def stop(self) -> None:
        record = self._record()
        if self._cause == "start" and not self.is_ready:  # The sandbox will never be.
            record = record.replace(end_reason="crashed")
        try:
            await self._extension.tell("stop", record, **self._machine)
        except Unavailable as error:
            log.warning("%s", error)


def _describe(record: SandboxRecord) -> dict[str, object]:
    return {
        "sandboxID": record.id,
        "nodeID": record.owner,
        "templateID": record.settings.template_id,
        "parentSandboxID": record.parent_sandbox_id,
        "metadata": record.settings.metadata,
        "customExtensionParams": json.loads(record.settings.extension_params),
        "endReason": record.end_reason,
    }
