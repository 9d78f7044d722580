"""The soak's checker finds real damage, and its faults are real."""

import json
import random
import subprocess

import boto3
import pytest
import trio
from botocore.config import Config
from botocore.exceptions import ClientError, ConnectionClosedError

from aenv.bench.node import BenchNode
from aenv.bench.soak import guest_probe, quota_user
from aenv.bench.soak.checker import Checker
from aenv.bench.soak.client import Client
from aenv.bench.soak.cluster import Cluster, Member
from aenv.bench.soak.faults import FAULTS
from aenv.bench.soak.model import UPLOADED, Loss, Model, SavedSnapshot, VolumeModel
from aenv.bench.soak.outsider import requests_for, require_not_found, require_unlisted
from aenv.bench.soak.report import SoakReport
from aenv.bench.soak.store_relay import StoreRelay
from aenv.bench.soak.teams import make_key
from aenv.bench.soak.user import Belongings
from aenv.bench.soak.volume_user import make_origin
from aenv.config import MIB
from tests.support.harness import AENV, run
from tests.support.minio import BUCKET


@pytest.fixture
async def cluster(node, nursery):
    """The shared node, as the soak sees it."""
    member = Member(node.home, node.port, {}, None)
    member.node, member.is_up = BenchNode(node.process, node.home), True
    async with member.node.api:
        yield Cluster([member], node.home, SoakReport(0, 0), nursery)


@pytest.mark.vm
async def test_a_wrong_byte_a_moved_deadline_and_a_lost_sandbox_are_losses(cluster, sandbox):
    report = cluster.report
    client, model = Client(cluster, "test", random.Random(0)), Model([])
    checker, sandbox_id = Checker(model, client, cluster), sandbox.sandbox_id
    await client.connect(sandbox_id)

    empty, size = guest_probe.install(sandbox), MIB + 5
    guest_probe.write_synced(sandbox, 1, seed=7, size=size)
    written = guest_probe.pattern(7, size)
    model.snapshots["it"] = SavedSnapshot(None, (empty[0], guest_probe.digest(written), *empty[2:]))

    async def losses_after(damage):
        with model.creating("it") as started:
            started.append(sandbox_id)
        await checker.poll_state(sandbox_id)
        report.losses.clear()
        damage()
        await checker.compare(sandbox_id)
        return "\n".join(report.losses)

    flip = f"printf '\\x{written[MIB] ^ 1:02x}' | dd of=part1 bs=1 seek={MIB} conv=notrunc,fsync"
    assert await losses_after(lambda: None) == ""
    assert (report.comparisons, report.disk_bytes_checked) == (1, size)
    assert f"{sandbox_id} holds" in await losses_after(lambda: run(sandbox, flip))
    assert f"{sandbox_id} ends at" in await losses_after(lambda: sandbox.set_timeout(300))
    assert "did not die, and is gone" in await losses_after(sandbox.kill)


@pytest.mark.vm
@pytest.mark.slow
async def test_a_write_that_the_model_does_not_know_is_a_loss_of_the_volume(cluster, sandbox):
    client, model = Client(cluster, "test", random.Random(0)), Model([])
    checker, origin = Checker(model, client, cluster), await make_origin(client)
    guest_probe.install(sandbox)
    template, volume = (
        sandbox.create_snapshot().snapshot_id,
        VolumeModel(origin.id, {origin.contents}),
    )
    await checker.compare_volume(volume)
    assert cluster.report.losses == []

    await client.upload(volume.id, UPLOADED, b"unknown")
    await checker.compare_volume(volume)
    await checker.check_and_delete_volume(volume, template)
    assert [f"volume {volume.id} holds" in each for each in cluster.report.losses] == [True] * 2
    await client.http("DELETE", f"/volumes/{volume.id}")
    await client.http("DELETE", f"/templates/{template}")


@pytest.mark.vm
@pytest.mark.slow
async def test_what_an_outsider_finds_and_a_quota_that_does_not_hold_are_losses(cluster, sandbox):
    owner, report = Client(cluster, "test", random.Random(0)), cluster.report
    key = await make_key(owner, quota_user.TEAM, quota_user.QUOTA + 1)
    other, things = Client(cluster, "test", random.Random(0), key), [sandbox.sandbox_id]
    requests = requests_for(theirs := Belongings(things, [], []), "base")
    try:
        for request in requests:
            await require_not_found(other, request)
        await require_unlisted(other, "/v2/sandboxes", theirs)
        with pytest.raises(Loss, match="got 200"):
            await require_not_found(owner, requests[0])
        with pytest.raises(Loss, match=sandbox.sandbox_id):
            await require_unlisted(owner, "/v2/sandboxes", theirs)

        await quota_user.QuotaUser(cluster, key).check()
        assert ["0 of 2 sandboxes could start 3" in each for each in report.losses] == [True]
    finally:
        await owner.http("DELETE", f"/teams/{quota_user.TEAM}?force=true")


async def test_the_relay_throttles_and_drops_requests_and_counts_them(minio, nursery):
    relay = StoreRelay(minio.port, random.Random(0))
    await nursery.start(relay.run)
    config = Config(retries={"total_max_attempts": 1}, proxies={})
    s3 = boto3.Session().client("s3", endpoint_url=f"http://127.0.0.1:{relay.port}", config=config)
    place, content = {"Bucket": BUCKET, "Key": "relayed"}, random.randbytes(MIB)

    def put():
        s3.put_object(**place, Body=content)

    def get():
        return s3.get_object(**place)["Body"].read()

    for request in put, get:
        await trio.to_thread.run_sync(request)
        with relay.throttling(1), pytest.raises(ClientError, match="SlowDown") as refusal:
            await trio.to_thread.run_sync(request)
        assert refusal.value.response["ResponseMetadata"]["HTTPStatusCode"] == 503
        with relay.away(), pytest.raises(ConnectionClosedError):
            await trio.to_thread.run_sync(request)
    assert await trio.to_thread.run_sync(get) == content
    assert (relay.throttled, relay.dropped) == (2, 2)


@pytest.mark.vm
@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_a_short_soak_fires_the_fault_and_loses_nothing(fault):
    command = [*AENV, "bench", "--soak", "0.25", "--fault", fault, "--json"]
    done = subprocess.run(command, stdout=subprocess.PIPE)
    report = json.loads(done.stdout)
    assert (report["losses"], done.returncode) == ([], 0)
    assert report["faults"][FAULTS[fault].title] >= 1
    assert report["disk_bytes_checked"] > 0
    assert report["volume_comparisons"] > 0
    assert len({place.partition("/")[2] for place in report["by_worker"]}) > 1
    assert len(report["by_team"]) == 3 and all(report["by_team"].values())
    assert report["refused_by_quota"] > 1
