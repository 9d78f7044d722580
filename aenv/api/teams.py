"""Changes to the cluster's teams and their keys."""

import time
from collections.abc import Callable

from aenv.api.credentials import Credentials, new_key, teams_in
from aenv.errors import AlreadyExists, Conflict, InvalidRequest, NotFound
from aenv.ids import new_id
from aenv.key_ids import digest_of_key, id_of_key
from aenv.storage.records import ApiKey, CredentialsRecord, Quota, Team
from aenv.teams import DEFAULT_TEAM

MAX_TEAMS, MAX_KEYS = 1000, 10_000


def find_team(record: CredentialsRecord, reference: str) -> Team:
    """Find a team by its id or its name."""
    teams = teams_in(record)
    named = (team for team in teams.values() if team.name == reference)
    if team := teams.get(reference) or next(named, None):
        return team
    raise NotFound(f"team {reference[:100]!r} was not found")


class Teams:
    """Each change is right if it is applied twice, as it is after a write whose reply was lost."""

    def __init__(self, credentials: Credentials) -> None:
        self._credentials = credentials

    async def create(self, name: str, quota: Quota) -> Team:
        team = Team(id=new_id(), name=name, created_at=time.time(), quota=quota)

        def add(old: CredentialsRecord) -> CredentialsRecord:
            others = [each for each in teams_in(old).values() if each.id != team.id]
            if any(name in (each.name, each.id) for each in others):
                raise AlreadyExists(f"team {name!r} exists already")
            if len(others) >= MAX_TEAMS:
                raise InvalidRequest(f"a cluster can have at most {MAX_TEAMS} teams")
            return old.replace(teams=old.teams | {team.id: team})

        await self._credentials.change(add)
        return team

    async def set_limits(self, reference: str, **limits: int | None) -> Team:
        return await self._change(reference, lambda x: x.replace(quota=x.quota.replace(**limits)))

    async def begin_deletion(self, reference: str) -> Team:
        """Revoke the team's keys, and let it start nothing more."""
        return await self._change(reference, lambda team: team.replace(is_being_deleted=True))

    async def finish_deletion(self, team: Team) -> None:
        await self._credentials.change(
            lambda old: old.replace(teams={k: v for k, v in old.teams.items() if k != team.id})
        )

    async def create_key(
        self, team: str, name: str, *, read_only: bool, lifetime: int | None
    ) -> tuple[str, ApiKey]:
        """Return a new key, which nothing can show again, and its description."""
        secret, now = new_key(), time.time()

        def add(old: CredentialsRecord) -> CredentialsRecord:
            if (owner := find_team(old, team)).is_being_deleted:
                raise Conflict(f"team {owner.name} is being deleted")
            key = ApiKey(
                id=id_of_key(secret),
                team=owner.id,
                name=name,
                read_only=read_only,
                created_at=now,
                expires_at=None if lifetime is None else now + lifetime,
            )
            keys = old.keys | {digest_of_key(secret): key}
            if len(keys) > MAX_KEYS:
                keys = {digest: each for digest, each in keys.items() if not each.has_expired(now)}
            if len(keys) > MAX_KEYS:
                raise InvalidRequest(f"a cluster can have at most {MAX_KEYS} keys; revoke some")
            return old.replace(keys=keys)

        return secret, (await self._credentials.change(add)).keys[digest_of_key(secret)]

    async def revoke_key(self, key_id: str) -> None:
        if all(key.id != key_id for key in (await self._credentials.read_again()).keys.values()):
            raise NotFound("no key has that id")  # What was given may be a key itself.
        await self._credentials.change(
            lambda old: old.replace(keys={k: v for k, v in old.keys.items() if v.id != key_id})
        )

    async def _change(self, reference: str, change: Callable[[Team], Team]) -> Team:
        def apply(old: CredentialsRecord) -> CredentialsRecord:
            team = change(find_team(old, reference))
            assert not (team.is_being_deleted and team.id == DEFAULT_TEAM)
            revoked = team.id if team.is_being_deleted else None
            keys = {digest: key for digest, key in old.keys.items() if key.team != revoked}
            return old.replace(teams=old.teams | {team.id: team}, keys=keys)

        return find_team(await self._credentials.change(apply), reference)
