"""The console with 10,000 sandboxes. With `-s` it prints what it measures."""

import time

import psutil
import pytest
import trio
from playwright.sync_api import expect

from aenv.ids import new_sandbox_id
from aenv.storage.records import SandboxRecord
from aenv.storage.stores.directory import DirectoryStore
from aenv.storage.table import Table, encode
from tests.api.web.browsing import link, listed_ids, requests_of, sign_in, wait_for_polls

pytestmark = [pytest.mark.vm, pytest.mark.slow]

RUNS, ROLLOUTS = 100, 100
WATCHED_FOR = 160  # Seconds. That includes one more read of the whole list.
TIME_TO_DRAW = """async action => {
    const began = performance.now();
    const element = document.querySelector(action.selector);
    Object.assign(element, action.properties);
    element.dispatchEvent(new Event(action.event));
    await new Promise(resolve => requestAnimationFrame(() => setTimeout(resolve)));
    return Math.round(performance.now() - began);
}"""


@pytest.fixture
def crowded(start_node):
    """A node with many copies of the record of one paused sandbox."""
    node = start_node()
    node.create().pause()
    node.stop()
    (real,) = trio.run(Table(DirectoryStore(node.store), SandboxRecord).read_all).values()
    (node.store / real.folder / real.id).unlink()
    names = [new_sandbox_id(real.owner) for _ in range(RUNS * ROLLOUTS)]
    for age, name in enumerate(names):
        run, rollout = divmod(age, ROLLOUTS)
        labels = {"run": f"run-{run}", "rollout": str(rollout), "reward": str(age * 37 % 101 / 100)}
        copy = real.replace(
            id=name,
            started_at=real.started_at - age,
            parent_sandbox_id=names[age - rollout] if rollout else None,
            settings=real.settings.replace(metadata=labels),
        )
        (node.store / copy.folder / name).write_bytes(encode(copy))
    node.start().api.get("/v2/sandboxes").raise_for_status()  # It waits for the index.
    return node


def cpu_share(node, wait):
    def used():
        return sum(sum(psutil.Process(x).cpu_times()[:2]) for x in {node.pid, *node.workers()})

    before, began = used(), time.monotonic()
    wait()
    return f"{(used() - before) / (time.monotonic() - began):.1%} of a core"


def test_the_page_and_the_polls_stay_small(page, crowded):
    print("\nunwatched, the node uses", cpu_share(crowded, lambda: time.sleep(20)))
    sign_in(page, crowded, "/nowhere")
    began = time.monotonic()
    link(page, "Runs").click()
    listed_ids(page).first.wait_for()
    print(f"first rows after {time.monotonic() - began:.2f} s")
    page.get_by_text("10,000 sandboxes in 100 groups").wait_for()
    print(f"all after {time.monotonic() - began:.2f} s")
    assert page.get_by_role("row").count() < 60

    for name, selector, event, properties in [
        ("filter", "[type=search]", "input", {"value": "reward>0.1"}),
        ("sort", "[aria-label=Sort]", "change", {"value": "label:rollout"}),
        ("group", "[aria-label=Group]", "change", {"value": "none"}),
        ("scroll", ".long-list", "scroll", {"scrollTop": 100_000}),
    ]:
        action = {"selector": selector, "event": event, "properties": properties}
        print(f"{name}: {page.evaluate(TIME_TO_DRAW, action)} ms")

    top = page.evaluate("document.querySelector('.long-list').scrollTop")
    in_sight = listed_ids(page).all_inner_texts()
    crowded.create(metadata={"reward": "1", "rollout": "1000"})  # Its row comes first.
    wait_for_polls(page)
    expect(page.locator(".long-list")).not_to_have_js_property("scrollTop", top)
    assert listed_ids(page).all_inner_texts() == in_sight
    crowded.api.delete("/sandboxes", params={"metadata": "rollout=1000"})

    urls = requests_of(page)
    share = cpu_share(crowded, lambda: page.wait_for_timeout(WATCHED_FOR * 1000))
    print("watched, the node uses", share)
    # The whole list once or twice, and its first 1,000 every 15 s.
    assert 20 <= sum("nextToken" in url for url in urls) <= 2 * 20 + 2 * WATCHED_FOR / 15

    page.goto(f"{crowded.url}/ui/tree")
    page.get_by_text("10,001 sandboxes").wait_for()
    page.get_by_role("table").press("End")
    expect(page.locator("[aria-rowindex='10002'] .primary")).to_be_focused()
