"""A real browser, and tabs in it that fail a test with any error of their scripts."""

import platform
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.harness import WAIT_TIMEOUT


# Not for the session, since Playwright keeps an event loop running in this thread.
@pytest.fixture(scope="module")
def browser():
    found = map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))
    program = next(filter(None, found), None)
    if not program and platform.freedesktop_os_release()["ID"] == "ubuntu":
        pytest.skip("there is no chromium or google-chrome on the PATH, and Ubuntu has only a snap")
    assert program, "these tests need `chromium` on the PATH"
    expect.set_options(timeout=WAIT_TIMEOUT * 1000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def context(browser):
    """One user's browser."""
    with browser.new_context(ignore_https_errors=True) as context:
        context.set_default_timeout(WAIT_TIMEOUT * 1000)
        yield context


@pytest.fixture
def page(context):
    problems = []
    page = context.new_page()
    page.on("pageerror", lambda error: problems.append(error.stack))
    page.on("console", lambda x: "Content Security Policy" in x.text and problems.append(x.text))
    yield page
    assert problems == []
