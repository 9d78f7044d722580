"""What R2, Object Lock and Google Cloud Storage each demand, against mocks of them."""

import random
import signal
import time

import pytest

from aenv.errors import HostError, TooLarge, Unavailable
from aenv.storage.node_state import NodeStateWriter
from aenv.storage.records import NodeState
from aenv.storage.stores import gcs, s3
from aenv.storage.stores.base import SizedChunks
from aenv.storage.stores.conditional_writes import require_conditional_writes
from aenv.storage.stores.locations import open_store
from aenv.tasks import gather
from tests.support.harness import Node, run
from tests.support.mock_buckets import R2, SERVICES, Gcs, ObjectLock

every_service = pytest.mark.parametrize("kind", SERVICES.values(), ids=SERVICES)


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(s3, "PART_SIZE", 10)
    for kind in SERVICES.values():
        monkeypatch.setattr(kind, "min_part_size", 10)


@every_service
async def test_parts_pages_and_unfinished_uploads(serve_fast, small_parts, monkeypatch, kind):
    monkeypatch.setattr(s3, "PAGE_SIZE", 2)
    server, content = serve_fast(kind), random.randbytes(35)
    store = open_store(server.url("x=1"))
    for name in "123":
        await store.put(f"a/{name}", [content])
    assert await store.list("a") == list("123")
    assert (await store.get("a/3")).content == content
    server.uploads["left"] = "x=1/a/4", 0, {}
    await store.discard_unfinished(time.time())
    assert not server.uploads


async def test_parts_stay_equal_however_many_there_are(serve_fast, small_parts):
    store, content = open_store(serve_fast(R2).url()), random.randbytes(2555)
    await store.put("a/b", [content])
    assert (await store.get("a/b")).content == content


async def test_an_object_of_too_many_parts_gets_larger_ones(serve_fast, small_parts, monkeypatch):
    monkeypatch.setattr(s3, "MAX_PARTS", 4)
    store, content = open_store(serve_fast(R2).url()), random.randbytes(99)
    await store.put("a/b", SizedChunks([content], len(content)))
    assert (await store.get("a/b")).content == content
    with pytest.raises(TooLarge):
        await store.put("a/c", [content])


async def test_flushes_of_the_node_state_share_the_writes_that_r2_allows(serve_fast):
    async def current_state():
        return NodeState(pins=(), running=(), layers=())

    server = serve_fast(R2)
    writer = NodeStateWriter(open_store(server.url()), lambda: "n-i", current_state)
    for _ in range(3):
        await gather([writer.flush] * 500)
    assert [method for method, _ in server.requests].count("PUT") - server.rate_limited <= 6


async def test_gcs_through_plain_s3_is_refused_with_the_fix(serve_fast):
    url = serve_fast(Gcs).url().replace("gs://", "s3://")
    with pytest.raises(HostError, match=r"does not enforce conditional writes.*gs://"):
        await require_conditional_writes(open_store(url))


async def test_googles_endpoint_is_known_in_an_s3_url(serve_fast, monkeypatch):
    monkeypatch.setattr(gcs, "HOST", "127.0.0.1")
    server = serve_fast(Gcs)
    version = await open_store(server.url().replace("gs://", "s3://")).put_if_absent("a/b", b"")
    assert version == str(server.objects["store/a/b"].generation)


async def test_a_wrong_key_for_gcs_is_named(serve_fast, monkeypatch):
    url = serve_fast(Gcs).url()
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hunter2")
    with pytest.raises(Unavailable, match="SignatureDoesNotMatch; check AWS_ACCESS_KEY_ID"):
        await open_store(url).get("a/b")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    with pytest.raises(Unavailable, match="needs credentials"):
        await open_store(url).get("a/b")


async def test_a_versioned_bucket_is_reported_once(serve_fast, caplog):
    store = open_store(serve_fast(ObjectLock).url())
    await gather([lambda: store.delete("a/b")] * 3)
    assert caplog.text.count("keeps old versions") == 1


@pytest.mark.slow
@pytest.mark.vm
@every_service
def test_a_node_pauses_and_resumes(serve, shared_node, tmp_path, kind):
    server = serve(kind)
    server.copy_in(shared_node.home.with_name("pristine"))
    node = Node(tmp_path / "node", store=server.url())
    try:
        sandbox = node.start().create()
        digest = run(sandbox, "head -c 20M /dev/urandom | tee file | md5sum")
        for _ in range(2):
            sandbox.pause()
            node.connect(sandbox)
        sandbox.pause()
        assert node.api.post("/gc").status_code == 200
        assert node.stop() == 0
        node.lose_cache()
        assert run(node.start().connect(sandbox), "md5sum < file") == digest
    finally:
        node.stop(signal.SIGKILL)
    assert "POST" in dict(server.requests), "no layer went up in parts"
    assert bool(server.rate_limited) == bool(server.write_interval)
    assert "Traceback" not in node.log
