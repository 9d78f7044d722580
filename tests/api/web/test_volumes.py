"""Volumes in the console."""

# ruff: noqa: RUF001

import pytest
from e2b import Volume
from playwright.sync_api import expect

from tests.api.web.browsing import button, link, requests_of, short, sign_in
from tests.support.harness import run

pytestmark = [pytest.mark.vm, pytest.mark.slow]

MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture
def volume(node):
    volume = Volume.create("w" * 128)
    yield volume
    Volume.destroy(volume.volume_id)


def test_from_a_writer_to_its_volume_and_the_files_there(page, node, volume, tidy):
    writer = node.create(volume_mounts={f"/mnt/{MARKUP}": volume})
    run(writer, f"cd /mnt/*; mkdir 'a&b #?%'; cd a*; echo text >'{MARKUP}\u202e'; ln -s /etc out")
    urls = requests_of(page)
    sign_in(page, node, f"/sandboxes/{writer.sandbox_id}")
    mount = page.get_by_role("group", name="Volumes").get_by_role("link")
    expect(mount).to_contain_text(f"@1/mnt/{MARKUP}writable")
    mount.click()

    rows = page.locator("tbody tr")
    expect(rows).to_have_count(1)
    node.api.post(f"/volumes/{volume.name}/versions", json={"name": "v1"}).raise_for_status()
    expect(rows.first).to_contain_text(f"2v1newest64 GiB{short(writer)}")
    assert not [url for url in urls if "/volumecontent" in url]

    link(page, "Files").click()
    link(page, "a&b #?%").click()
    page.reload()
    expect(rows).to_contain_text([f"{MARKUP}‹U+202E›5 B644", "out→ /etc"])
    run(writer, "rm -r /mnt/*/a*")
    button(page, "Refresh").click()
    expect(page.get_by_role("alert")).to_contain_text("a&b #?%")
    page.get_by_role("navigation", name="Folder").get_by_role("link").click()
    expect(page.get_by_text("This folder is empty")).to_be_visible()
    assert page.locator("main img").count() == 0

    page.keyboard.press("v")
    page.get_by_label("Filter").fill("www")
    link(rows, short(writer)).click()
    expect(page.locator(".page-head .status")).to_have_text("Running")

    page.set_viewport_size({"width": 360, "height": 740})
    one = f"/volumes/{volume.name}"
    for path in f"/sandboxes/{writer.sandbox_id}", "/volumes", one, f"{one}/files":
        page.goto(f"{node.url}/ui{path}")
        expect(page.locator(".page-head").first).to_be_visible()
        expect(page.get_by_label("Loading")).to_have_count(0)
        for element in "html", ".page":
            assert page.locator(element).evaluate("x => x.scrollWidth <= x.clientWidth"), path


def test_a_delete_needs_the_right_and_a_confirmation(page, node, volume):
    key = node.api.post("/api-keys", json={"team": "default", "readOnly": True}).json()
    sign_in(page, node, f"/volumes/{volume.name}/files", key["apiKey"])
    expect(page.get_by_text("This folder is empty")).to_be_visible()
    expect(button(page, "Delete")).to_have_count(0)
    button(page, "Sign out").click()
    node.api.delete(f"/api-keys/{key['keyID']}")

    sign_in(page, node, "/volumes")
    link(page, volume.name).click()
    dialog = page.get_by_role("dialog")
    button(page, "Delete").click()
    button(dialog, "Cancel").click()
    expect(dialog).to_be_hidden()
    assert node.api.get(f"/volumes/{volume.name}").status_code == 200
    button(page, "Delete").click()
    button(dialog, "Delete").click()
    expect(page.get_by_role("heading", name="Volumes", exact=True)).to_be_visible()
    expect(link(page, volume.name)).to_have_count(0)
    page.go_back()
    expect(page.get_by_text("No such volume")).to_be_visible()
