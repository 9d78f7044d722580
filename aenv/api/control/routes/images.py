"""Routes that convert images, from a registry or from blobs that `uploads` has received."""

from typing import Any

from pydantic import Field
from typing_extensions import TypedDict

from aenv.api.control.access import WRITE
from aenv.api.control.operations import Body, Routes
from aenv.api.control.requests import ImageName, Registry
from aenv.api.control.services import Services
from aenv.config import MIB
from aenv.image_names import UPLOADED, Name
from aenv.storage.pins import Pins
from aenv.template.images.formats import MAX_LAYERS, Digest

routes = Routes()


class Conversion(Body):
    image: ImageName


class ConvertedImage(TypedDict):
    snapshotID: str
    diskSizeMB: int


@routes.route("POST", "/images", WRITE, 200)
async def convert(services: Services, body: Conversion) -> ConvertedImage:
    """Convert an image ahead of need, without booting it. Its tag is resolved anew."""
    with Pins() as pins:
        snapshot = await services.images.open(body.image, pins, refresh=True)
    return {"snapshotID": snapshot.id, "diskSizeMB": snapshot.disk.size // MIB}


class Inspection(Conversion):
    registry: Registry | None = None
    refresh: bool = Field(False, description="Resolve a tag anew, however lately that was done.")


class InspectedImage(TypedDict):
    image: str
    config: dict[str, Any]


@routes.route("POST", "/images/inspect", WRITE, 200)
async def inspect(services: Services, body: Inspection) -> InspectedImage:
    """Give an image's configuration, and its name with its digest. No layer is pulled."""
    login = body.registry.login() if body.registry else None
    image = await services.images.describe(body.image, login, refresh=body.refresh)
    is_uploaded = body.image.startswith(UPLOADED + "sha256:")
    name = body.image if is_uploaded else str(Name.parse(body.image).at(image.digest))
    return {"image": name, "config": image.config.to_json()}


class Chain(Body):
    diffIDs: list[Digest] = Field(max_length=MAX_LAYERS)


class Converted(TypedDict):
    count: int


@routes.route("POST", "/images/converted-layers", WRITE, 200)
async def count_converted(services: Services, body: Chain) -> Converted:
    """Count the layers of a chain, from the lowest up, that need not be uploaded."""
    return {"count": await services.images.count_converted(body.diffIDs)}
