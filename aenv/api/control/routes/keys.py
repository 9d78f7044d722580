"""Routes for keys: what the caller's is, those of teams, and replacing the administrator's."""

from functools import partial

from pydantic import Field
from typing_extensions import TypedDict

from aenv.api import auth
from aenv.api.control import requests
from aenv.api.control.access import ADMIN, READ
from aenv.api.control.operations import Body, Headers, Query, Routes
from aenv.api.control.replies import timestamp
from aenv.api.control.services import Services
from aenv.api.credentials import Caller, teams_in
from aenv.api.teams import Teams, find_team
from aenv.storage.records import ApiKey, Team

MAX_GRACE = 90 * 86400

routes = Routes()


class Rotate(Body):
    graceSeconds: int = Field(0, ge=0, le=MAX_GRACE)


class KeyHeaders(Headers):
    key: str | None = Field(None, alias="x-api-key")
    authorization: str | None = None


class NewKey(Body):
    team: str = Field(max_length=100, description="Its name or its id.")
    name: str = Field("", max_length=200, description="Says who or what has the key.")
    readOnly: bool = False
    expiresInSeconds: requests.Retention | None = None


class KeySearch(Query):
    team: str | None = None


class Identity(TypedDict):
    keyID: str
    teamID: str
    team: str
    readOnly: bool
    administrator: bool


class Rotated(TypedDict):
    apiKey: str


class KeyInfo(TypedDict):
    keyID: str
    teamID: str
    team: str
    name: str
    readOnly: bool
    createdAt: str
    expiresAt: str | None


class CreatedKey(KeyInfo):
    apiKey: str


def register_peer_calls(services: Services) -> None:
    async def read_again() -> None:
        await services.credentials.read_again()

    services.peers.provide("credentials_changed", read_again)
    services.credentials.announce_change = partial(services.peers.ask_all, "credentials_changed")


@routes.route("GET", "/identity", READ, 200)
async def identity(services: Services, caller: Caller) -> Identity:
    """Say which team the caller's key acts for, and what it may do."""
    return {
        "keyID": caller.key_id,
        "teamID": caller.team.id,
        "team": caller.team.name,
        "readOnly": caller.is_read_only,
        "administrator": caller.is_admin,
    }


@routes.route("POST", "/api-key", ADMIN, 201)
async def rotate(services: Services, body: Rotate, headers: KeyHeaders) -> Rotated:
    """Replace the administrator's key on every node. The old one works for `graceSeconds` more."""
    key = auth.api_key(headers.key, headers.authorization)
    return Rotated(apiKey=await services.credentials.rotate(key, body.graceSeconds))


@routes.route("POST", "/api-keys", ADMIN, 201)
async def create(services: Services, body: NewKey) -> CreatedKey:
    """Make a key for a team. Only this reply ever has it."""
    secret, key = await Teams(services.credentials).create_key(
        body.team, body.name, read_only=body.readOnly, lifetime=body.expiresInSeconds
    )
    return {**_describe(key, await services.credentials.find_team(key.team)), "apiKey": secret}


@routes.route("GET", "/api-keys", ADMIN, 200)
async def search(services: Services, query: KeySearch) -> list[KeyInfo]:
    """List the keys of one team or of all, oldest first."""
    record = await services.credentials.read_again()
    teams, wanted = teams_in(record), query.team and find_team(record, query.team).id
    keys = (key for key in record.keys.values() if not wanted or key.team == wanted)
    return [_describe(key, teams[key.team]) for key in keys]


@routes.route("DELETE", "/api-keys/{key_id}", ADMIN, 204)
async def revoke(services: Services, key_id: str) -> None:
    """Revoke a key on every node."""
    await Teams(services.credentials).revoke_key(key_id)


def _describe(key: ApiKey, team: Team) -> KeyInfo:
    return {
        "keyID": key.id,
        "teamID": team.id,
        "team": team.name,
        "name": key.name,
        "readOnly": key.read_only,
        "createdAt": timestamp(key.created_at),
        "expiresAt": None if key.expires_at is None else timestamp(key.expires_at),
    }
