"""Diffs for a worker. It lends both snapshots to the main process, which has the node's cache."""

from pathlib import Path

from aenv.api.control.services import Differ
from aenv.node.workers.lending import Lender, Loan
from aenv.node.workers.siblings import MAIN, Siblings
from aenv.sandbox.snapshot import Snapshot
from aenv.storage.diff.options import Options
from aenv.storage.pins import Pins


def serve_diffs(siblings: Siblings, differ: Differ, lender: Lender) -> None:
    """Answer the workers' calls, in the main process."""

    async def compare(team: str, loans: list[Loan], options: Options, output: Path) -> None:
        with Pins() as pins:
            old, new = [await lender.borrow(loan, pins) for loan in loans]
            await differ.compare(team, old, new, options, output)

    siblings.handle("compare", compare)


class WorkerDiffer:
    def __init__(self, siblings: Siblings, lender: Lender) -> None:
        self._siblings = siblings
        self._lender = lender

    async def compare(
        self, team: str, old: Snapshot, new: Snapshot, options: Options, output: Path
    ) -> None:
        loans = [await self._lender.lend(snapshot) for snapshot in (old, new)]
        await self._siblings.call(
            MAIN, "compare", team=team, loans=loans, options=options, output=output
        )
