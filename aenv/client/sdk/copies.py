"""Starts a sandbox from a snapshot, with the settings that a fork would have inherited."""

import time

import httpx
from e2b import NotFoundException

from aenv.client.api import Json, segment
from aenv.client.sdk.transport import Api, Call

COMMIT_TIMEOUT, COMMIT_POLL_INTERVAL = 30.0, 0.25


def has_hidden_settings(described: Json) -> bool:
    """Whether a sandbox may have network settings that the API does not show, as a secret."""
    return "rules" in described["network"] or _has_private_proxy(described)


def settings_of(described: Json) -> Json:
    """The fields of a create that give a sandbox those settings, and never more of a network."""
    settings = {
        "autoPause": described["lifecycle"]["onTimeout"] == "pause",
        "autoResume": {"enabled": described["lifecycle"]["autoResume"]},
        "pausedRetentionSeconds": described["pausedRetentionSeconds"],
        "allowInternetAccess": described["allowInternetAccess"],
        "network": described["network"],
    }
    if _has_private_proxy(described):
        ingress = {"allowPublicTraffic": described["network"]["allowPublicTraffic"]}
        settings |= {"allowInternetAccess": False, "network": ingress}
    return settings


def mounts_missing_from(api: Api, origin: str, described: Json) -> list[Json]:
    """The `volumeMounts` that give a copy from `origin` the versions that a sandbox began with.

    A snapshot brings the mounts that it has. None of these makes the copy a writer.
    """
    if not (mounts := described.get("volumeMounts")):
        return []
    snapshot = api.send(Call("GET", f"/snapshots/{segment(origin)}", httpx.Response.json))
    present = {each["path"] for each in snapshot.get("volumeMounts", ())}
    modes = {"rw": "private", "private": "private", "ro": "ro"}
    return [
        {"name": f"{x['volumeID']}@{x['version']}:{modes[x['mode']]}", "path": x["path"]}
        for x in mounts
        if x["path"] not in present
    ]


def create(api: Api, template: str, fields: Json) -> Json:
    body = {"templateID": template, **fields}
    described: Json = api.send(
        Call("POST", "/v2/sandboxes", httpx.Response.json, body=body), retry=False
    )
    return described


def create_from_capture(api: Api, snapshot_id: str, fields: Json) -> Json:
    """Start from the snapshot of a fork or a pause, which other nodes know once it is committed."""
    deadline = time.monotonic() + COMMIT_TIMEOUT
    while True:
        try:
            return create(api, snapshot_id, fields)
        except NotFoundException:
            if time.monotonic() > deadline:
                raise
        time.sleep(COMMIT_POLL_INTERVAL)


def _has_private_proxy(described: Json) -> bool:
    """The API shows neither a proxy's password nor its authorities."""
    return bool(described["network"].get("egressProxy", {}).keys() & {"username", "tls"})
