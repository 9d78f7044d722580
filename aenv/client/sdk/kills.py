"""Kills the sandboxes that a job has started."""

import logging
import time
from contextlib import suppress

from e2b import SandboxException, SandboxNotFoundException

from aenv.client.sdk import calls
from aenv.client.sdk.job import map_concurrently
from aenv.client.sdk.transport import Api, Call, status_of

RETRY_DELAYS = 0.5, 1.0, 2.0

log = logging.getLogger("aenv.client")


def kill_by_id(api: Api, sandbox_ids: list[str]) -> None:
    def kill(sandbox_id: str) -> None:
        with suppress(SandboxNotFoundException):
            api.send(calls.on_sandbox("DELETE", sandbox_id))

    map_concurrently(kill, sandbox_ids)


def kill_by_label(api: Api, key: str, value: str) -> None:
    """Kill all that have a label, which includes those whose ids were lost with a reply."""
    hint = f"`aenv rm -m {key}={value}` kills what is left"
    query = {"metadata": f"{key}={value}"}
    kill = Call("DELETE", "/sandboxes", lambda x: x.headers.get("X-Unreachable-Nodes"), query)
    for delay in (*RETRY_DELAYS, None):
        try:
            if unreachable := api.send(kill):
                log.warning("the nodes %s did not answer; %s", unreachable, hint)
            return
        except Exception as error:
            if delay is None or (status_of(error) or 500) < 500:
                raise SandboxException(f"cannot kill the sandboxes: {error}; {hint}") from error
            time.sleep(delay)
