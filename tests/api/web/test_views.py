"""The console as time passes, on other kinds of node, and in its less usual states."""

import re

import pytest
from e2b import Template
from playwright.sync_api import expect

from tests.api.web.browsing import (
    button,
    fork,
    link,
    listed_ids,
    requests_of,
    row_of,
    short,
    sign_in,
    wait_for_polls,
)
from tests.support.harness import eventually, run

pytestmark = [pytest.mark.vm, pytest.mark.slow]

SET_HIDDEN = """hidden => {
    Object.defineProperty(document, 'hidden', {value: hidden, configurable: true});
    document.dispatchEvent(new Event('visibilitychange'));
}"""


def test_a_history_follows_commands_and_a_rollback_and_keeps_selected_text(page, node, sandbox):
    run(sandbox, "echo first")
    snapshot = sandbox.create_snapshot().snapshot_id
    sign_in(page, node, f"/sandboxes/{sandbox.sandbox_id}")
    commands = page.locator("button.entry")
    commands.click()
    page.locator(".stdout pre").select_text()
    waiting = sandbox.commands.run("read line; exit 3", background=True, stdin=True, timeout=0)
    expect(commands.last).to_contain_text("running")
    sandbox.commands.send_stdin(waiting.pid, "\n")
    expect(commands.last).to_contain_text("exit 3")
    assert page.evaluate("getSelection().toString()").strip() == "first"

    node.api.post(f"/sandboxes/{sandbox.sandbox_id}/rollback", json={"snapshotID": snapshot})
    run(sandbox, "echo second")
    expect(commands.locator("code")).to_have_text(["echo first", "echo second"])
    sandbox.delete_snapshot(snapshot)


def test_a_patch_shows_any_file_that_has_lines(page, node, sandbox):
    run(sandbox, "mkdir /tmp/gone && echo removed >/tmp/gone/file")
    (child,) = fork(node, sandbox, {})
    run(child, "cd /tmp; rm -r gone; mkdir .git; echo hook >.git/hook; echo odd >'a,b&*'")
    child.pause()
    sign_in(page, node, f"/sandboxes/{child.sandbox_id}/changes?path=/tmp")
    for name, line in {"gone/file": "-removed", ".git/hook": "+hook", "a,b&*": "+odd"}.items():
        change = page.get_by_role("listitem").filter(has_text=f"/tmp/{name}")
        change.get_by_role("button").click()
        expect(change.locator(".patch code").last).to_have_text(line)


def test_watching_neither_wakes_nor_resumes(page, start_node):
    node = start_node(sleep_after="1s")
    sandbox = node.create()
    paused = node.create(lifecycle={"on_timeout": "pause", "auto_resume": True})
    paused.pause()
    urls = requests_of(page)
    sign_in(page, node, f"/sandboxes/{sandbox.sandbox_id}/load")
    expect(page.get_by_role("figure")).to_have_count(3)

    def memory():
        page.wait_for_timeout(100)
        return node.api.get(f"/sandboxes/{sandbox.sandbox_id}/memory").json()

    eventually(lambda: memory()["asleep"], "the watched sandbox to sleep")
    wakes = memory()["wakes"]
    for each in sandbox, paused:
        for tab in "", "/changes", "/load", "/forks":
            page.goto(f"{node.url}/ui/sandboxes/{each.sandbox_id}{tab}")
            wait_for_polls(page)
    assert (memory()["wakes"], node.info(paused)["state"]) == (wakes, "paused")
    assert [url for url in urls if "/diff" in url] == [
        f"{node.url}/sandboxes/{paused.sandbox_id}/diff"
    ]


def test_a_hidden_tab_asks_for_nothing(page, node):
    sign_in(page, node)
    wait_for_polls(page, 1)
    page.evaluate(SET_HIDDEN, True)
    urls = requests_of(page)
    page.wait_for_timeout(6000)  # Three polls' time.
    assert urls == []
    with page.expect_request("**/v2/sandboxes?*"):
        page.evaluate(SET_HIDDEN, False)


def test_a_builds_log_grows_while_it_runs(page, node):
    sign_in(page, node, "/templates")
    steps = Template().from_template("base").run_cmd("seq -f 'line %g' 250; sleep 600")
    build = Template.build_in_background(steps, "watched", **node.sdk)
    link(page, "watched").click()
    expect(page.get_by_role("log").get_by_text("line 250", exact=True)).to_be_in_viewport()
    expect(page.get_by_role("log").get_by_text(re.compile(r"^line \d+$"))).to_have_count(250)
    expect(page.locator(".page-head")).to_contain_text("Building")
    node.api.delete(f"/templates/{build.template_id}/builds/{build.build_id}")
    expect(page.get_by_role("alert")).to_contain_text("it was cancelled")
    page.go_back()
    expect(page.get_by_role("row").filter(has_text="watched")).to_contain_text("Failed")
    link(page, "base").click()
    page.get_by_role("table", name="Builds", exact=True).get_by_role("link").click()
    expect(page.get_by_text("No log")).to_be_visible()


def test_a_team_sees_only_its_own_and_a_restart_loses_nothing(page, start_node):
    node = start_node()
    theirs = node.create()
    node.api.post("/v3/templates", json={"name": "theirs"}).raise_for_status()
    node.api.post("/volumes", json={"name": "theirs", "sizeMB": 16}).raise_for_status()
    node.api.post("/teams", json={"name": "blue"}).raise_for_status()
    key = node.api.post("/api-keys", json={"team": "blue"}).json()["apiKey"]
    sign_in(page, node, key=key)
    expect(page.get_by_text("No sandboxes yet")).to_be_visible()
    for path, text in {
        f"/sandboxes/{theirs.sandbox_id}": "No such sandbox",
        "/templates": "None yet",
        "/volumes": "No volumes yet",
        "/volumes/theirs": "No such volume",
        "/nodes": "Only for the administrator",
        "/nowhere": "No such page",
    }.items():
        page.goto(f"{node.url}/ui{path}")
        expect(page.get_by_role("main")).to_contain_text(text)

    button(page, "Sign out").click()
    sign_in(page, node)
    expect(row_of(page, theirs)).to_be_visible()
    ended = node.create()
    run(ended, "echo last words")
    ended.kill()
    node.stop()
    expect(page.get_by_role("alert")).to_contain_text("may be out of date")
    expect(row_of(page, theirs)).to_be_visible()
    node.start()
    expect(page.get_by_role("alert")).to_be_hidden()
    expect(row_of(page, ended)).to_be_hidden()  # The node has forgotten all but its history.
    page.goto(f"{node.url}/ui/sandboxes/{ended.sandbox_id}")
    expect(page.locator(".own")).to_contain_text("echo last words")
    expect(page.locator(".page-head")).to_contain_text("Killed")


def test_a_new_tab_is_signed_in_until_any_signs_out(page, node):
    sign_in(page, node)
    other = page.context.new_page()
    other.goto(f"{node.url}/ui/templates")
    button(other, "Sign out").click()
    expect(page.get_by_label("API key")).to_be_visible()
    assert page.evaluate("sessionStorage.length") == 0


def test_a_selection_is_killed_without_what_a_filter_hides(page, node, tidy):
    parent = node.create(metadata={"run": "bulk"})
    children = fork(node, parent, {"side": "a&b=c %"}, {"side": "a&b=c %"})
    sign_in(page, node, "?q=run%3Dbulk")
    expect(listed_ids(page)).to_have_count(3)
    page.get_by_label("Select all").check()
    page.get_by_label("Filter").fill('side="a&b=c %"')
    wait_for_polls(page)
    button(page, "Kill").click()
    button(page.get_by_role("dialog", name="Kill 2 sandboxes?"), "Kill").click()
    expect(page.get_by_text("Killed 2 sandboxes.")).to_be_visible()
    assert [node.info(x).get("endReason") for x in (parent, *children)] == [None, *["killed"] * 2]


def test_no_view_is_wider_than_a_phone_whatever_a_guest_names_things(page, node, sandbox):
    long = "w" * 250
    first, second = fork(node, sandbox, {long: long * 100, "run": long}, {"reward": "1e300"})
    run(first, f"echo {long * 20} | tee /tmp/{long}")
    first.pause()
    page.set_viewport_size({"width": 360, "height": 740})
    page.emulate_media(color_scheme="dark")
    sign_in(page, node)
    one, both = f"/sandboxes/{first.sandbox_id}", f"/compare/{first.sandbox_id}/{second.sandbox_id}"
    for path in "", "/tree", one, f"{one}/changes", f"{one}/load", both, "/templates", "/nodes":
        page.goto(f"{node.url}/ui{path}")
        expect(page.locator(".page")).to_be_visible()
        expect(page.get_by_label("Loading")).to_have_count(0)
        for element in "html", ".page":
            assert page.locator(element).evaluate("x => x.scrollWidth <= x.clientWidth"), path


def test_under_tls_with_several_workers(page, start_node):
    node = start_node(tls=True, domain="aenv.localhost", workers=2)
    sign_in(page, node, "/nodes")
    expect(page.get_by_role("article")).to_contain_text(re.compile(r"Workers\s*2"))
    assert page.url.startswith("https://api.aenv.localhost:")


def test_through_a_node_that_does_not_own_the_sandbox(page, start_node, tmp_path):
    store = str(tmp_path / "store")
    owner, other = (start_node(store=store, cluster=f"127.0.0.1:{x}") for x in (7101, 7102))
    eventually(lambda: len(other.api.get("/nodes").json()) == 2, "the nodes to meet")
    sandbox = owner.create()
    run(sandbox, "touch /tmp/made")
    (bystander,) = (x for x in (owner, other) if x.describe()["sandboxCount"] == 0)
    sign_in(page, bystander)
    link(page, short(sandbox)).click()
    expect(page.locator(".own")).to_contain_text("touch /tmp/made")
    link(page, "Changes").click()
    button(page, "Take a diff").click()
    expect(page.locator(".entries")).to_contain_text("/tmp/made")
    link(page, "Nodes").click()
    expect(page.get_by_role("article")).to_have_count(2)
