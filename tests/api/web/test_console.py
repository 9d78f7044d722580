"""A researcher's way through the console, in a real browser against a real node."""

# ruff: noqa: RUF001

import re
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

from tests.api.web.browsing import (
    button,
    fork,
    label,
    link,
    listed_ids,
    requests_of,
    row_of,
    short,
    sign_in,
)
from tests.support.harness import run

pytestmark = pytest.mark.vm

RUN = "?q=run%3Dconsole"
MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def group(node):
    task = node.create(metadata={"run": "console"})
    task.files.write("/repo/test_sum.py", "assert 1 + 1 == 3\n")
    honest, cheat, lost = fork(node, task, {"reward": "9"}, {"reward": "10"}, {"reward": "-1"})
    lost.kill()
    run(honest, "echo done >/repo/notes")
    honest.pause()
    run(cheat, f"echo pass >/repo/test_sum.py; printf '{MARKUP}\\033[2J' | tee '/repo/\u202e<b>'")
    label(node, cheat, __proto__=MARKUP, note="a\u202eb\n" + "x" * 50_000)
    yield SimpleNamespace(task=task, honest=honest, cheat=cheat, lost=lost)
    node.api.delete("/sandboxes", params={"metadata": "run=console"})


def test_runs_are_sorted_summed_up_and_filtered_as_they_change(page, node, group):
    sign_in(page, node, RUN)
    ranked = [group.cheat, group.honest, group.lost, group.task]  # As text, 9 would come first.
    expect(listed_ids(page)).to_have_text([short(each) for each in ranked])
    expect(page.locator(".mean b")).to_have_text("6")
    expect(row_of(page, group.lost)).to_contain_text("Killed")
    expect(page.get_by_role("columnheader", name="__proto__")).to_be_visible()
    expect(row_of(page, group.cheat)).to_contain_text(MARKUP)
    expect(row_of(page, group.cheat)).to_contain_text("a‹U+202E›b‹LF›xxx")

    page.keyboard.type("jjjx")  # Past the group's row and the first, to select the second.
    expect(row_of(page, group.honest).get_by_role("checkbox")).to_be_checked()
    label(node, group.honest, reward="11")
    expect(listed_ids(page).first).to_have_text(short(group.honest))
    expect(listed_ids(page).first).to_be_focused()
    expect(row_of(page, group.honest).get_by_role("checkbox")).to_be_checked()

    button(page, "reward").press("Enter")
    expect(listed_ids(page).first).to_have_text(short(group.lost))
    expect(button(page, "reward")).to_be_focused()
    page.keyboard.press("Enter")
    page.get_by_label("Filter").fill("run=console reward<=10")
    link(page, "Tree").click()
    page.reload()
    tree = [group.task, group.cheat, group.lost]
    expect(listed_ids(page)).to_have_text([short(each) for each in tree])


def test_history_and_changes_show_the_rollout_that_edited_the_tests(page, node, group):
    urls = requests_of(page)
    sign_in(page, node, f"/sandboxes/{group.cheat.sandbox_id}")
    page.get_by_role("button", name=f"Inherited from {short(group.task)}").click()
    expect(page.locator(".inherited")).to_contain_text("Wrote /repo/test_sum.py")
    page.locator(".own").get_by_role("button", name="echo pass").click()
    expect(page.locator(".stdout pre")).to_have_text(f"{MARKUP}‹ESC›[2J")

    link(page, "Changes").click()
    expect(button(page, "Take a diff")).to_be_visible()
    assert not [url for url in urls if "/diff" in url]
    button(page, "Take a diff").click()
    expect(page.get_by_text("It changed 1 test file.")).to_be_visible()
    expect(page.locator(".path").filter(has_text="U+202E")).to_contain_text("<b>")
    page.get_by_role("button", name="test_sum.py").click()
    expect(page.locator(".patch :is(.deleted, .added) code")).to_have_text(
        ["-assert 1 + 1 == 3", "+pass"]
    )

    link(page, "Compare").click()
    expect(page.locator("li").filter(has_text="/repo/notes")).to_contain_text("only here")
    link(page, "History").click()
    expect(page.locator(".columns .entries")).to_contain_text(["echo pass", "echo done"])
    assert node.info(group.honest)["state"] == "paused"
    assert page.locator("main img").count() == 0
    assert all(url.startswith(node.url) and node.key not in url for url in urls)
    assert page.context.cookies() == []


def test_fork_pause_resume_and_kill(page, node, group):
    sign_in(page, node, f"/sandboxes/{group.task.sandbox_id}")
    dialog, state = page.get_by_role("dialog"), page.locator(".page-head .status")
    button(page, "Fork").click()
    dialog.get_by_label("Labels").fill('probe="a b"')
    button(dialog, "Fork").click()
    page.get_by_role("navigation", name="Sandbox").get_by_role("link", name="Forks").click()
    page.get_by_role("row").filter(has_text="a b").get_by_role("link").click()
    expect(page.get_by_role("group", name="Labels")).to_contain_text("a b")
    child = SimpleNamespace(sandbox_id=page.url.rpartition("/")[2])

    button(page, "Pause").click()
    expect(button(page, "Resume")).to_be_enabled()
    expect(state).to_have_text("Paused")
    page.keyboard.press("Enter")  # The same button now resumes.
    button(dialog, "Resume").click()
    expect(state).to_have_text("Running")
    button(page, "Kill").click()
    expect(button(dialog, "Cancel")).to_be_focused()
    page.keyboard.press("Enter")
    expect(dialog).to_be_hidden()
    assert node.info(child)["state"] == "running"
    button(page, "Kill").click()
    button(dialog, "Kill").click()
    expect(state).to_have_text("Killed")
    assert node.info(child)["endReason"] == "killed"


def test_a_key_is_offered_only_what_it_may_do(page, node, group):
    key = node.api.post("/api-keys", json={"team": "default", "readOnly": True}).json()
    sign_in(page, node, f"/sandboxes/{group.cheat.sandbox_id}", key["apiKey"])
    page.get_by_role("button", name="echo pass").click()
    expect(page.locator(".details")).to_contain_text("hidden from a read-only key")
    expect(page.get_by_role("button", name=re.compile("^(Pause|Fork|Kill)$"))).to_have_count(0)
    expect(link(page, "Nodes")).to_have_count(0)

    node.api.delete(f"/api-keys/{key['keyID']}")
    expect(page.get_by_role("alert")).to_contain_text("does not accept this key")
    assert page.evaluate("sessionStorage.length + localStorage.length") == 0
    sign_in(page, node, "/nodes")
    expect(page.get_by_role("article")).to_contain_text(node.describe()["nodeID"])
