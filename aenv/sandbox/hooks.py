"""Lifecycle hooks: HTTP calls to the operator's service when a machine starts and stops."""

import json
import logging
import os
import ssl
from collections.abc import Callable
from typing import Any, Literal

from aenv.config import KIB, Config
from aenv.errors import InvalidRequest, Unavailable
from aenv.ids import new_id
from aenv.logs import current_request
from aenv.storage.records import SandboxRecord
from aenv.tasks import time_limit
from aenv.vm.network.slots import Slot

MAX_QUOTED_REPLY = 500
MAX_PARAMS_SIZE = 64 * KIB
MAX_PARAMS_DEPTH = 32

Cause = Literal["start", "resume", "rollback"]

log = logging.getLogger(__name__)


class HookClient:
    def __init__(self, config: Config) -> None:
        self.is_enabled = config.hook_url is not None
        self._url = config.hook_url
        self._timeout = config.hook_timeout
        self._tls = ssl.create_default_context() if self._url else None

    async def send(self, event: str, record: SandboxRecord, **machine: str) -> None:
        """Call the hook, and raise unless it agrees. The URL may hold a password: never log it."""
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
                    body_start = await anext(reply.aiter_raw(), b"")
        except (httpx.HTTPError, httpx.InvalidURL, OSError) as error:
            raise Unavailable(f"{failed}: {error!r} (hook_url)") from None
        reason = body_start[:MAX_QUOTED_REPLY].decode(errors="replace").strip()
        raise Unavailable(f"{failed} with {reply.status_code}: {reason}".rstrip(": "))


class Hooks:
    """The hook calls about one machine of one sandbox."""

    def __init__(
        self, client: HookClient, cause: Cause, record: Callable[[], SandboxRecord]
    ) -> None:
        self._client = client
        self._cause = cause
        self.is_ready = False
        self._record = record
        self._machine = {"machineID": new_id()}

    @property
    def are_called(self) -> bool:
        return self._client.is_enabled

    async def start(self, slot: Slot) -> None:
        slot.is_reusable = False  # A hook may leave anything in the namespace.
        self._machine["networkNamespace"] = f"/proc/{os.getpid()}/fd/{slot.namespace}"
        await self._client.send(self._cause, self._record(), **self._machine)

    async def update(self, proposed: SandboxRecord) -> None:
        await self._client.send("update", proposed, **self._machine)

    async def stop(self) -> None:
        record = self._record()
        if self._cause == "start" and not self.is_ready:  # The sandbox will never be.
            record = record.replace(end_reason="crashed")
        try:
            await self._client.send("stop", record, **self._machine)
        except Unavailable as error:
            log.warning("%s", error)


def _describe(record: SandboxRecord) -> dict[str, object]:
    return {
        "sandboxID": record.id,
        "teamID": record.settings.team,
        "nodeID": record.owner,
        "templateID": record.settings.template_id,
        "parentSandboxID": record.parent_sandbox_id,
        "metadata": record.settings.metadata,
        "customExtensionParams": json.loads(record.settings.extension_params),
        "endReason": record.end_reason,
    }


def encode_params(params: dict[str, Any]) -> str:
    """Check `customExtensionParams`, and return the JSON text that a sandbox keeps of them."""
    try:
        text = json.dumps(params, allow_nan=False, ensure_ascii=False, separators=(",", ":"))
    except ValueError:
        raise InvalidRequest("customExtensionParams hold a number that JSON cannot") from None
    if len(text.encode()) > MAX_PARAMS_SIZE or _depth(params) > MAX_PARAMS_DEPTH:
        limit = f"{MAX_PARAMS_SIZE} bytes and {MAX_PARAMS_DEPTH} levels"
        raise InvalidRequest(f"customExtensionParams are over their limit of {limit}")
    return text


def patch_params(text: str, patch: dict[str, Any]) -> str:
    return encode_params(_merge(json.loads(text), patch))


def _merge(old: object, patch: dict[str, Any]) -> dict[str, Any]:
    """Apply an RFC 7386 patch: null removes a key, objects merge, and all else replaces."""
    merged = dict(old) if isinstance(old, dict) else {}
    for key, value in patch.items():
        if value is None:
            merged.pop(key, None)
        else:
            merged[key] = _merge(merged.get(key), value) if isinstance(value, dict) else value
    return merged


def _depth(value: object) -> int:
    if not isinstance(value, dict | list):
        return 0
    return 1 + max(map(_depth, value.values() if isinstance(value, dict) else value), default=0)
