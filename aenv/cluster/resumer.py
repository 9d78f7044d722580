"""Resumes the sandboxes that a stop suspended, without waiting for their next call."""

import logging
from functools import partial
from typing import NoReturn

import trio
from cachetools import TTLCache

from aenv.cluster.migration import Migrator
from aenv.errors import AenvError, Busy, Unavailable
from aenv.retry import delays
from aenv.sandbox.manager import CONCURRENCY, SandboxManager
from aenv.sandbox.sandbox import Sandbox
from aenv.tasks import gather

BATCH_DELAY = 0.5  # Those of one node come together.
# After this many, apart from a lack of room or of the store, it is shown as paused.
MAX_FAILURES = 5
MAX_REMEMBERED, REMEMBERED_FOR = 65_536, 600.0

log = logging.getLogger(__name__)


class Resumer:
    def __init__(self, manager: SandboxManager, migrator: Migrator) -> None:
        self._manager = manager
        self._migrator = migrator
        # They outlast a move, since nodes that all fail would hand the sandbox round for ever.
        self._failures = TTLCache[str, list[str]](MAX_REMEMBERED, REMEMBERED_FOR, trio.current_time)

    async def run(self) -> NoReturn:
        while True:
            arrived = trio.Event()
            self._manager.registry.on_suspended = arrived.set
            for delay in delays():
                if not (suspended := self._suspended()):
                    break
                await gather([partial(self._resume, x) for x in suspended], limit=CONCURRENCY)
                await trio.sleep(delay)
            await arrived.wait()
            await trio.sleep(BATCH_DELAY)

    def _suspended(self) -> list[Sandbox]:
        manager = self._manager
        return [] if manager.admission.is_stopping else list(manager.registry.suspended.values())

    async def _resume(self, sandbox: Sandbox) -> None:
        failures = self._failures.get(sandbox.id, [])
        try:
            if len(failures) < MAX_FAILURES:
                await self._migrator.resume_suspended(sandbox)
            else:
                await sandbox.leave_paused(f"it cannot resume: {failures[-1]}")
            self._failures.pop(sandbox.id, None)
        except (Busy, Unavailable) as error:
            log.debug("sandbox %s cannot resume yet: %s", sandbox.id, error)
        except AenvError as error:
            self._failures[sandbox.id] = [*failures, str(error)]
        except Exception:  # One sandbox's trouble must not end the node.
            log.exception("cannot resume sandbox %s", sandbox.id)
