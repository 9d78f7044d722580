"""Routes of the SDKs' `Secret`. None gives a value back."""

import re
from contextlib import suppress
from typing import Annotated, NotRequired

import trio
from pydantic import AfterValidator, Field, SecretStr
from typing_extensions import TypedDict

from aenv.api.control import requests
from aenv.api.control.access import READ, WRITE, require
from aenv.api.control.network import check_header_value
from aenv.api.control.operations import Body, Query, Reply, Routes
from aenv.api.control.paging import Paged
from aenv.api.control.replies import timestamp
from aenv.api.control.services import Services
from aenv.api.credentials import Caller
from aenv.config import KIB
from aenv.errors import AenvError
from aenv.sandbox.selection import Position
from aenv.storage.records import SecretRecord
from aenv.storage.secret_store import ID_PREFIX, TRUSTED_FOR, placeholder_of

MAX_METADATA_ENTRIES, MAX_METADATA_SIZE = 32, 8 * KIB

routes = Routes()


def _check_name(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_-]{1,128}", text) or text.lower().startswith(ID_PREFIX):
        raise ValueError(f"use up to 128 letters, digits, '-' and '_', and no {ID_PREFIX!r} first")
    return text.lower()


def _check_value(value: SecretStr) -> SecretStr:
    if not check_header_value(value.get_secret_value()):
        raise ValueError("it is empty")
    return value


Metadata = Annotated[
    dict[str, str],
    Field(max_length=MAX_METADATA_ENTRIES),
    requests.max_total_size(MAX_METADATA_SIZE),
]


class NewVersion(Body):
    value: Annotated[SecretStr, AfterValidator(_check_value)]
    metadata: Metadata | None = None


class NewSecret(NewVersion):
    name: Annotated[str, AfterValidator(_check_name)]
    randomizedPlaceholder: bool | None = None


class SecretView(Query):
    includePlaceholder: bool | None = Field(None, description="By default, if the key may write.")


class SecretInfo(TypedDict):
    secretID: str
    name: str
    currentVersion: int
    metadata: dict[str, str]
    createdAt: str
    updatedAt: str
    randomizedPlaceholder: bool
    placeholder: NotRequired[str]


def register_peer_calls(services: Services) -> None:
    async def forget(team: str, secret_id: str) -> None:
        await services.of(team).secrets.forget(secret_id)

    services.peers.provide("secret_changed", forget)


@routes.route("POST", "/secrets", WRITE, 201)
async def create(
    services: Services, body: NewSecret, headers: requests.CreateHeaders
) -> SecretInfo:
    """Store a secret, for header rules to use."""
    secret = await services.secrets.create(
        body.name,
        body.value.get_secret_value(),
        body.metadata or {},
        randomized=bool(body.randomizedPlaceholder),
        once=headers.key,
    )
    await _announce(services, secret)
    return _describe(secret, with_placeholder=True)


@routes.route("GET", "/secrets", READ, 200)
async def search(services: Services, caller: Caller, query: Paged) -> Reply[list[SecretInfo]]:
    """List the team's secrets, newest first."""
    secrets, after = await services.secrets.read_all(), query.after
    found = (each for each in secrets if after is None or _position(each) < after)
    return query.page(
        sorted(found, key=_position, reverse=True),
        _position,
        lambda each: _describe(each, with_placeholder=not caller.is_read_only),
    )


@routes.route("GET", "/secrets/{secret}", READ, 200)
async def get(services: Services, caller: Caller, secret: str, query: SecretView) -> SecretInfo:
    """Describe a secret, by its name or its id."""
    if query.includePlaceholder:
        require(WRITE, caller)
    with_placeholder = query.includePlaceholder is not False and not caller.is_read_only
    return _describe(await services.secrets.get(secret), with_placeholder=with_placeholder)


@routes.route("POST", "/secrets/{secret}", WRITE, 200)
async def update(services: Services, secret: str, body: NewVersion) -> SecretInfo:
    """Store a new version. Running sandboxes use it from their next request."""
    updated = await services.secrets.update(secret, body.value.get_secret_value(), body.metadata)
    await _announce(services, updated)
    return _describe(updated, with_placeholder=False)


@routes.route("DELETE", "/secrets/{secret}", WRITE, 204)
async def delete(services: Services, secret: str) -> None:
    """Delete a secret. Requests whose rule names it then fail."""
    await _announce(services, await services.secrets.delete(secret))


async def _announce(services: Services, secret: SecretRecord) -> None:
    """Have every node drop its copy. One that misses this does so soon by itself."""
    with trio.move_on_after(TRUSTED_FOR), suppress(AenvError):
        await services.peers.ask_all("secret_changed", team=services.team, secret_id=secret.id)


def _position(secret: SecretRecord) -> Position:
    return secret.created_at, secret.id


def _describe(secret: SecretRecord, *, with_placeholder: bool) -> SecretInfo:
    info: SecretInfo = {
        "secretID": secret.id,
        "name": secret.name,
        "currentVersion": secret.version,
        "metadata": secret.metadata,
        "createdAt": timestamp(secret.created_at),
        "updatedAt": timestamp(secret.updated_at),
        "randomizedPlaceholder": secret.token is not None,
    }
    if with_placeholder:
        info["placeholder"] = placeholder_of(secret)
    return info
