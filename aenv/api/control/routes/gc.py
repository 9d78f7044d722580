"""The route that collects garbage."""

from typing_extensions import TypedDict

from aenv.api.control.access import ADMIN
from aenv.api.control.operations import Body, Routes
from aenv.api.control.services import Services

routes = Routes()


class Collect(Body):
    dryRun: bool = False


class Amount(TypedDict):
    objects: int
    bytes: int


class Collected(Amount):
    dryRun: bool
    folders: dict[str, Amount]


@routes.route("POST", "/gc", ADMIN, 200)
async def collect(services: Services, body: Collect) -> Collected:
    """Delete from the store what nothing refers to, or with `dryRun` only count it."""
    tallies = await services.collector.collect(dry_run=body.dryRun)
    return Collected(
        dryRun=body.dryRun,
        objects=sum(tally.objects for tally in tallies.values()),
        bytes=sum(tally.size for tally in tallies.values()),
        folders={name: Amount(objects=x.objects, bytes=x.size) for name, x in tallies.items()},
    )
