"""Routes that convert images, from a registry or from blobs that `uploads` has received."""

from pydantic import Field
from typing_extensions import TypedDict

from aenv.api.control.operations import Body, Routes
from aenv.api.control.routes.cold_starts import ImageName
from aenv.api.control.services import Services
from aenv.config import MIB
from aenv.storage.pins import Pins
from aenv.template.images.formats import MAX_LAYERS, Digest

routes = Routes()


class Conversion(Body):
    image: ImageName


class ConvertedImage(TypedDict):
    snapshotID: str
    diskSizeMB: int


@routes.route("POST", "/images", 200)
async def convert(services: Services, body: Conversion) -> ConvertedImage:
    """Convert an image ahead of need, without booting it."""
    with Pins() as pins:
        snapshot = await services.images.open(body.image, pins)
    return {"snapshotID": snapshot.id, "diskSizeMB": snapshot.disk.size // MIB}


class Chain(Body):
    diffIDs: list[Digest] = Field(max_length=MAX_LAYERS)


class Converted(TypedDict):
    count: int


@routes.route("POST", "/images/converted-layers", 200)
async def count_converted(services: Services, body: Chain) -> Converted:
    """Count the layers of a chain, from the lowest up, that need not be uploaded."""
    return {"count": await services.images.count_converted(body.diffIDs)}
