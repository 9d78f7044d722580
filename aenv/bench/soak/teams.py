"""The soak's teams. Each has a quota, and a template of its own with the probe in it."""

import random
from typing import NamedTuple

from e2b import Sandbox

from aenv.bench.soak import guest_probe
from aenv.bench.soak.client import Client
from aenv.bench.soak.cluster import Cluster
from aenv.bench.soak.model import SavedSnapshot
from aenv.teams import DEFAULT_TEAM

# More than their users ever run. With any quota, each start needs a grant from one of the nodes.
AMPLE_QUOTA = 32


class Team(NamedTuple):
    name: str
    key: str | None  # None is the administrator's.
    template: str
    saved: SavedSnapshot


async def make_key(admin: Client, team: str, quota: int) -> str:
    """Create a team, and return a key of it."""
    (await admin.http("POST", "/teams", name=team, maxSandboxes=quota)).raise_for_status()
    reply = await admin.http("POST", "/api-keys", team=team)
    return str(reply.raise_for_status().json()["apiKey"])


async def make_team(cluster: Cluster, admin: Client, name: str) -> Team:
    key = None if name == DEFAULT_TEAM else await make_key(admin, name, AMPLE_QUOTA)
    client = Client(cluster, "operator", random.Random(name), key)
    sandbox_id = await client.create(None)
    contents = await client.call(sandbox_id, guest_probe.install)
    snapshot = await client.sdk(Sandbox.create_snapshot, sandbox_id)
    await client.sdk(Sandbox.kill, sandbox_id)
    return Team(name, key, snapshot.snapshot_id, SavedSnapshot(None, contents))
