"""Lists of sandboxes: filters, order and paging, and the bulk kill that shares the filters."""

from datetime import timedelta, timezone
from urllib.parse import urlencode

import pytest
from e2b import SandboxException, SandboxQuery, SandboxState

from tests.api.helpers import ODD_METADATA, pages

pytestmark = pytest.mark.vm

SUITE_METADATA = {"suite": "listing"}


@pytest.fixture(scope="module")
def sandboxes(node):
    """Four sandboxes, oldest first. The second is paused, and the third has another template."""
    first = node.create(metadata=SUITE_METADATA | ODD_METADATA | {"empty": ""})
    second = node.create(metadata=SUITE_METADATA | {"a b": "x", "kind": "even"})
    second.pause()
    first.create_snapshot("listing/other:v1")
    third = node.create("listing/other:v1", metadata=SUITE_METADATA)
    fourth = node.create(metadata=SUITE_METADATA | {"kind": "even"})
    yield [each.sandbox_id for each in (first, second, third, fourth)]
    node.api.delete("/sandboxes", params={"metadata": "suite=listing"})
    first.delete_snapshot("listing/other")


@pytest.fixture
def find(sandboxes, sdk):
    """Return the positions in `sandboxes` of those that match, oldest first."""

    def search(metadata=None, **filters):
        query = SandboxQuery(metadata=SUITE_METADATA | (metadata or {}), **filters)
        return [
            sandboxes.index(each.sandbox_id) for each in sdk.list(query, order="asc").next_items()
        ]

    return search


def test_metadata_stays_text(sandboxes, sdk, find):
    assert sdk.get_info(sandboxes[0]).metadata == SUITE_METADATA | ODD_METADATA | {"empty": ""}
    for key, value in [*ODD_METADATA.items(), ("empty", "")]:
        assert find({key: value}) == [0], key
    assert find(ODD_METADATA) == [0]
    assert find({"100%": " %zz"}) == []


def test_all_pairs_must_match(find):
    assert find({"kind": "even"}) == [1, 3]
    assert find({"kind": "even", "a b": "x"}) == [1]
    assert find({"kind": "Even"}) == []


def test_by_state(find):
    assert find(state=[SandboxState.PAUSED]) == [1]
    assert find(state=[SandboxState.RUNNING]) == [0, 2, 3]
    assert find(state=[SandboxState.RUNNING, SandboxState.PAUSED]) == find() == [0, 1, 2, 3]


def test_by_template(sandboxes, sdk, find):
    assert find(template="base") == [0, 1, 3]
    assert find(template="listing/other") == [2]
    assert find(template=sdk.get_info(sandboxes[2]).template_id) == [2]
    assert find(template="unknown") == []


def test_by_time_of_start(sandboxes, sdk, find):
    start = sdk.get_info(sandboxes[2]).started_at
    assert find(started_after=start) == [2, 3]
    assert find(started_after=start.astimezone(timezone(timedelta(hours=5.5)))) == [2, 3]
    assert find(started_after=start + timedelta(milliseconds=1)) == [3]


def test_pages_in_both_orders(sandboxes, sdk):
    def paged(**options):
        found = pages(sdk.list(SandboxQuery(metadata=SUITE_METADATA), **options))
        return [[sandboxes.index(each.sandbox_id) for each in page] for page in found]

    assert paged() == [[3, 2, 1, 0]]
    assert paged(limit=3) == [[3, 2, 1], [0]]
    assert paged(limit=2, order="asc") == [[0, 1], [2, 3]]
    with pytest.raises(SandboxException, match="nextToken"):
        paged(next_token="nonsense")


def test_a_page_may_follow_a_sandbox_that_has_gone(sandboxes, sdk, create):
    newest = create(metadata=SUITE_METADATA)
    paginator = sdk.list(SandboxQuery(metadata=SUITE_METADATA), limit=1)
    assert paginator.next_items()[0].sandbox_id == newest.sandbox_id
    newest.kill()
    assert [each.sandbox_id for (each,) in pages(paginator)] == sandboxes[::-1]


def test_the_older_route_lists_the_running(node, sandboxes):
    listed = node.api.get("/sandboxes", params={"metadata": "kind=even"}).json()
    assert [each["sandboxID"] for each in listed] == [sandboxes[3]]


def test_a_bulk_kill_ends_what_matches_and_nothing_else(node, sandboxes, tidy):
    running, paused = (node.create(metadata={"run": "4 2"}) for _ in range(2))
    paused.pause()
    for careless in ({}, {"metadata": ""}, {"metadata": "run"}, {"state": "paused"}):
        assert node.api.delete("/sandboxes", params=careless).status_code == 400

    def kill(**filters):
        filters["metadata"] = urlencode({"run": "4 2"})
        return node.api.delete("/sandboxes", params=filters).json()["sandboxIDs"]

    assert kill(state="paused") == [paused.sandbox_id]
    assert kill() == [running.sandbox_id]
    assert kill() == []
    assert node.sandbox_ids() >= set(sandboxes)
