"""What a user does in the console."""

from playwright.sync_api import expect


def sign_in(page, node, path="", key=None, origin=None):
    page.goto(f"{origin or node.url}/ui{path}")
    page.get_by_label("API key").fill(key or node.key)
    page.keyboard.press("Enter")
    expect(button(page, "Sign out")).to_be_visible()


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def link(within, name):
    return within.get_by_role("link", name=name, exact=True)


def short(sandbox):
    return sandbox.sandbox_id[:8]


def row_of(page, sandbox):
    return page.get_by_role("row").filter(has=link(page, short(sandbox)))


def listed_ids(page):
    return page.locator(".rows a.primary")


def label(node, sandbox, **labels):
    node.api.patch(f"/sandboxes/{sandbox.sandbox_id}", json={"metadata": labels}).raise_for_status()


def fork(node, sandbox, *labels):
    body = {"metadata": labels, "timeout": 3600}
    children = node.api.post(f"/sandboxes/{sandbox.sandbox_id}/fork", json=body).json()
    return [node.connect(child["sandbox"]["sandboxID"]) for child in children]


def requests_of(page):
    """A list that collects the URL of each request from now on."""
    urls = []
    page.on("request", lambda request: urls.append(request.url))
    return urls


def wait_for_polls(page, count=2):
    for _ in range(count):
        with page.expect_response("**/v2/sandboxes?*"):
            pass
