"""Asks for each team's things with the keys of the others, which must find none of them."""

import random
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import trio

from aenv.bench.soak import guest_probe
from aenv.bench.soak.checker import attempt
from aenv.bench.soak.client import Client
from aenv.bench.soak.cluster import Cluster
from aenv.bench.soak.model import UPLOADED, Loss
from aenv.bench.soak.user import Belongings, User

INTERVAL = 1.0
LISTS = "/v2/sandboxes", "/snapshots", "/volumes"


class Request(NamedTuple):
    method: str
    path: str
    body: dict[str, object] | None = None


class Outsider:
    """If a request that was refused did harm all the same, the owner's model finds that."""

    def __init__(self, cluster: Cluster, users: Sequence[User]) -> None:
        self._cluster = cluster
        self._users = users
        self._rng = random.Random(f"{cluster.report.seed} outsider")

    async def run(self, done: trio.Event) -> None:
        while not done.is_set() and not self._cluster.report.is_full:
            await trio.sleep(INTERVAL)
            owner = self._rng.choice(self._users)
            team = self._rng.choice([x.team for x in self._users if x.team != owner.team])
            client = Client(self._cluster, "outsider", self._rng, team.key)
            request = self._rng.choice(requests_for(owner.belongings, team.template))
            ask = partial(require_not_found, client, request)
            await attempt("ask for another team's, in vain", ask, self._cluster)
            look = partial(require_unlisted, client, self._rng.choice(LISTS), owner.belongings)
            await attempt("list, with none of another team's", look, self._cluster)


def requests_for(theirs: Belongings, own_template: str) -> list[Request]:
    """List ways to read, change, copy and delete each of these things."""
    requests = []
    for path in (f"/sandboxes/{each}" for each in theirs.sandboxes):
        requests += [Request("GET", path), Request("GET", f"{path}/logs"), Request("DELETE", path)]
        requests += [Request("POST", f"{path}/{x}", {"timeout": 1}) for x in ("connect", "fork")]
        requests.append(Request("POST", f"{path}/pause"))
    for snapshot in theirs.snapshots:
        requests += [
            Request("GET", f"/snapshots/{snapshot}"),
            Request("DELETE", f"/templates/{snapshot}"),
            Request("POST", "/v2/sandboxes", {"templateID": snapshot}),
        ]
    for volume in theirs.volumes:
        mounts = [{"name": f"{volume}:ro", "path": guest_probe.MOUNT_PATH}]
        requests += [
            Request("GET", guest_probe.download_url(volume, UPLOADED)),
            Request("PUT", guest_probe.upload_url(volume, UPLOADED)),
            Request("DELETE", f"/volumes/{volume}"),
            Request("POST", "/volumes", {"name": "copy", "source": volume}),
            Request("POST", "/v2/sandboxes", {"templateID": own_template, "volumeMounts": mounts}),
        ]
    return requests


async def require_not_found(client: Client, request: Request) -> None:
    reply = await client.http(request.method, request.path, **request.body or {})
    if reply.is_server_error:  # A fault may explain that.
        reply.raise_for_status()
    if reply.status_code != 404 or "endReason" in reply.text:
        raise Loss(f"another team's {request} got {reply.status_code}: {reply.text[:200]!r}")


async def require_unlisted(client: Client, path: str, theirs: Belongings) -> None:
    listed = (await client.http("GET", path)).raise_for_status().text
    if seen := [name for names in theirs for name in names if name in listed]:
        raise Loss(f"{path} lists another team's {' '.join(seen)}")
