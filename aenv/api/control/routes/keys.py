"""The route that replaces the API key."""

from pydantic import Field
from typing_extensions import TypedDict

from aenv.api import auth
from aenv.api.control.operations import Body, Headers, Routes
from aenv.api.control.services import Services

MAX_GRACE = 90 * 86400

routes = Routes()


class Rotate(Body):
    graceSeconds: int = Field(0, ge=0, le=MAX_GRACE)


class Caller(Headers):
    key: str | None = Field(None, alias="x-api-key")
    authorization: str | None = None


class Rotated(TypedDict):
    apiKey: str


@routes.route("POST", "/api-key", 201)
async def rotate(services: Services, body: Rotate, headers: Caller) -> Rotated:
    """Replace the API key on every node. The old one works for `graceSeconds` more."""
    key = auth.api_key(headers.key, headers.authorization)
    return Rotated(apiKey=await services.credentials.rotate(key, body.graceSeconds))
