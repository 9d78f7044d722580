"""No page of a guest's reaches the console's key, by any way that a node can serve one."""

from contextlib import contextmanager

import pytest
from playwright.sync_api import Error, expect

from tests.api.helpers import routing, start_server
from tests.api.web import guest_site
from tests.api.web.browsing import button, sign_in

pytestmark = [pytest.mark.vm, pytest.mark.slow]

# Browsers resolve it by themselves, and treat it as secure. Its subdomains are of one site.
DOMAIN = "aenv.localhost"
RAN = "guest script ran"
READ_KEY = "sessionStorage.getItem('aenv.key')"
REGISTER_WORKER = "url => navigator.serviceWorker.register(url, {scope: '/'}).then(x => x.scope)"


@pytest.fixture(scope="module")
def guest(node):
    sandbox = node.create()
    start_server(sandbox, guest_site)
    sandbox.files.write("/tmp/page.html", guest_site.PAGE)
    sandbox.files.write("/tmp/script.js", guest_site.SCRIPT)
    drawing = "<svg xmlns='http://www.w3.org/2000/svg'><script>self.guestScriptRan=1</script></svg>"
    sandbox.files.write("/tmp/drawing.svg", drawing)
    yield sandbox
    sandbox.kill()


@pytest.fixture
def console(node):
    return f"http://api.{DOMAIN}:{node.port}"


@pytest.fixture
def sibling(node, guest):
    return f"http://8000-{guest.sandbox_id}.{DOMAIN}:{node.port}"


@pytest.fixture
def tab(context, node, console):
    """A tab that holds the key."""
    sign_in(tab := context.new_page(), node, origin=console)
    assert tab.evaluate(READ_KEY) == node.key
    return tab


def signed(guest, console, path):
    return f"{console}/files?{guest.download_url(path).partition('?')[2]}"


@contextmanager
def routed_to(tab, guest):
    """As a browser's extension does that adds headers to every request."""
    tab.set_extra_http_headers(routing(guest))
    yield
    tab.set_extra_http_headers({})


def assert_is_kept_from_the_origin(tab):
    assert tab.evaluate("origin") == "null"
    for attempt in READ_KEY, "navigator.serviceWorker":
        with pytest.raises(Error, match="SecurityError"):
            tab.evaluate(attempt)
    ask_other_tabs = """new Promise(resolve => {
        const channel = new BroadcastChannel('aenv.session');
        channel.onmessage = event => resolve(event.data);
        channel.postMessage({type: 'ask'});
        setTimeout(resolve, 1000, null);
    })"""
    assert tab.evaluate(ask_other_tabs) is None


@pytest.mark.parametrize("path", ["/tmp/page.html", "/tmp/drawing.svg"])
def test_a_signed_file_runs_no_script(tab, guest, console, path):
    assert tab.goto(signed(guest, console, path)).ok
    assert tab.title() != RAN and not tab.evaluate("self.guestScriptRan")
    assert tab.evaluate("origin") == "null"


def test_the_console_loads_no_signed_file_as_code(tab, guest, console):
    url = signed(guest, console, "/tmp/script.js")
    assert tab.evaluate("url => fetch(url).then(x => x.text())", url) == guest_site.SCRIPT.decode()
    for attempt in "url => import(url)", REGISTER_WORKER, "x => { document.body.innerHTML = x }":
        with pytest.raises(Error, match=r"Trusted|dynamically imported"):
            tab.evaluate(attempt, url)
    assert not tab.evaluate("self.guestScriptRan")


def test_no_service_worker_comes_from_a_guest_even_where_no_policy_forbids_it(tab, guest, console):
    tab.goto(f"{console}/openapi.json")
    with pytest.raises(Error, match="403"):
        tab.evaluate(REGISTER_WORKER, signed(guest, console, "/tmp/script.js"))
    with tab.expect_popup() as popup:  # A tab's own headers do not reach a worker's request.
        tab.evaluate("open('/openapi.json')")
    tab.context.set_extra_http_headers(routing(guest))
    with pytest.raises(Error, match="403"):
        popup.value.evaluate(REGISTER_WORKER, "/worker.js")


@pytest.mark.parametrize("path", ["/", "/proxy/", "/ui"])
def test_a_page_routed_by_header_runs_but_not_in_the_consoles_origin(tab, guest, console, path):
    other = tab.context.new_page()
    other.goto(f"{console}/ui")
    expect(button(other, "Sign out")).to_be_visible()  # So a tab does answer when asked.
    with routed_to(tab, guest):
        tab.goto(console + path)
        expect(tab).to_have_title(RAN)
        assert_is_kept_from_the_origin(tab)


def test_a_guest_cannot_replace_the_console_in_the_cache(tab, guest, console):
    with routed_to(tab, guest):
        for path in "/ui/static/main.js", "/ui":
            tab.goto(console + path)
            assert "guest" in tab.reload().text()
    tab.goto(f"{console}/ui/static/main.js")
    tab.go_back()  # Here a browser takes whatever it has cached.
    expect(button(tab, "Sign out")).to_be_visible()
    assert not tab.evaluate("self.guestScriptRan")


def test_a_sibling_host_cannot_plant_a_page_in_the_cache(tab, guest, console, sibling):
    tab.goto(f"{sibling}/")
    plant = "([url, headers]) => fetch(url, {headers}).then(x => x.text())"
    with pytest.raises(Error, match="Failed to fetch"):
        tab.evaluate(plant, [f"{console}/ui", routing(guest)])
    # The preflight of /files allows any header, for the SDKs.
    assert "guest" in tab.evaluate(plant, [f"{console}/files", routing(guest)])
    assert tab.goto(f"{console}/files").status == 401


def test_a_sibling_host_can_neither_frame_nor_hold_nor_call_the_console(tab, console, sibling):
    tab.goto(f"{sibling}/")
    assert tab.evaluate(READ_KEY) is None
    add_frame = """url => new Promise(onload => document.body.append(
        Object.assign(document.createElement('iframe'), {src: url, onload})))"""
    tab.evaluate(add_frame, f"{console}/ui")
    assert tab.frames[1].url.startswith("chrome-error:")

    with tab.expect_popup() as popup:
        tab.evaluate("url => { self.opened = open(url) }", f"{console}/ui")
    expect(popup.value.locator("#app > *").first).to_be_visible()
    assert popup.value.evaluate("opener") is None and tab.evaluate("opened.closed")

    call = "url => fetch(url, {credentials: 'include', mode: 'no-cors', method: 'POST'})"
    with tab.expect_response("**/v2/sandboxes") as reply:
        tab.evaluate(call, f"{console}/v2/sandboxes")
    assert reply.value.status == 401


def test_under_its_own_host_a_guest_keeps_storage_and_service_workers(tab, sibling):
    tab.goto(f"{sibling}/ui")
    expect(tab).to_have_title(RAN)
    assert tab.evaluate("localStorage.kept = 'yes'") == "yes"
    assert tab.evaluate(REGISTER_WORKER, "/worker.js") == f"{sibling}/"
