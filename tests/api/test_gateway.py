"""Egress by domain, header rules and proxies. Every name and address here is the tests' own."""

import errno
import hashlib
import io
import os
import re
import shlex
import subprocess
import sys
import zipfile
from pathlib import Path

import httpx
import pytest
from e2b import ALL_TRAFFIC, CommandExitException, Secret

from aenv.vm import linux
from aenv.vm.network.gateway.gateway import MAX_CONNECTIONS
from tests.api import fake_network, gateway_client
from tests.api.fake_network import HOST, OTHER_PUBLIC, PORT, PRIVATE, PUBLIC, NameServer
from tests.api.fake_sites import BANNER_PORT, PROXY_PORT, TLS_PROXY_PORT, WEBSOCKET_PORT, Sites
from tests.api.helpers import SDKS, routing, start_server
from tests.integrations.harbor_jobs import outcome, run_job, write_task
from tests.support.harness import WAIT_TIMEOUT, descriptors, eventually, run
from tests.template.images.registry import busybox_layer, serve_registry

pytestmark = pytest.mark.vm

DENIED, OWN_NAME_SERVER = "203.0.113.30", "203.0.113.53"
CERTIFIED = "api.test", "*.files.test", "other.test", "proxy.test"
CERTIFIED += "index.example", "api.anthropic.com"  # The guide's. Here they too are the tests' own.
NAMES = dict.fromkeys(["api.test", "a.files.test", "a.b.files.test", "files.test"], PUBLIC)
NAMES |= dict.fromkeys(["index.example", "api.anthropic.com", "uncertified.test"], PUBLIC)
NAMES |= dict.fromkeys(["other.test", "proxy.test"], OTHER_PUBLIC)
# Names that are allowed, and lead where no guest may go.
TRAPS = {
    "private": PRIVATE[0],
    "operator": DENIED,
    "host": HOST,
    "loopback": "127.0.0.1",
    "agent": "169.254.1.2",
    "gateway": "169.254.0.1",
    "resolver": "240.0.0.1",
    "listed": OTHER_PUBLIC,
}
ALLOWED = {"allow_out": ["API.test.", "*.files.test"], "deny_out": [ALL_TRAFFIC]}
VALUE = "sk-" + "7e57" * 8
GUIDE = Path(__file__).parents[2] / "docs/guides/locked-down-rollouts.md"


@pytest.fixture(scope="module")
def sites(name_server, tmp_path_factory):
    name_server.names |= NAMES | {f"{name}.files.test": to for name, to in TRAPS.items()}
    folder = tmp_path_factory.mktemp("sites")
    with (
        fake_network.other_hosts(DENIED, OWN_NAME_SERVER) as namespace,
        Sites(namespace, folder, CERTIFIED) as sites,
    ):
        with linux.inside("net", namespace):
            sites.own_name_server = sites.enter_context(NameServer(OWN_NAME_SERVER))
        sites.own_name_server.names["inner.files.test"] = OTHER_PUBLIC
        sites.authority.cert_pem.write_to_path(folder / "ca.pem")
        yield sites


@pytest.fixture(scope="module")
def node(sites, start_module_node):
    """Its `base` trusts the sites' authority, as real guests do those of real sites."""
    ca_file = sites.folder / "ca.pem"
    node = start_module_node(guests_may_not_reach=[DENIED], egress_ca_file=str(ca_file))
    with node.create() as sandbox:
        sandbox.files.write("/tmp/client.py", Path(gateway_client.__file__).read_text())
        sandbox.files.write("/tmp/ca.pem", ca_file.read_text())
        # With few authorities, TLS starts much sooner under emulation.
        run(sandbox, "cp /tmp/ca.pem /etc/ssl/certs/ca-certificates.crt", user="root")
        run(sandbox, "curl --version; python3 /tmp/client.py")
        sandbox.create_snapshot("base")
    return node


@pytest.fixture(scope="module")
def secret(node):
    return Secret.create("Model-Key", VALUE, **options_of(node))


def options_of(node):
    return {name: value for name, value in node.sdk.items() if name != "sandbox_url"}


def rule(domain="api.test", **headers):
    return {"rules": {domain: [{"transform": {"headers": headers}}]}}


def fetch(sandbox, *requests):
    """Give the body for each of curl's requests, or its exit code."""
    script = "".join(f"curl -sm {WAIT_TIMEOUT} {each} || printf $?; echo; " for each in requests)
    return [line for line in run(sandbox, script).splitlines() if line]


def call(sandbox, *calls):
    output = run(sandbox, f"python3 -S /tmp/client.py {shlex.join(calls)}")
    # A reset that arrives before the client's shutdown is reported so.
    return output.replace(os.strerror(errno.ENOTCONN), "refused").splitlines()


def get(host, method="GET", target="/"):
    return f"{method} {target} HTTP/1.1\r\nHost: {host}\r\n\r\n"


def log_of(node, sandbox):
    entries = node.api.get(f"/v2/sandboxes/{sandbox.sandbox_id}/logs").json()["logs"]
    return "\n".join(each["message"] for each in entries)


def test_only_allowed_names_resolve_and_are_reached(node, name_server, tidy):
    sandbox = node.create(network=ALLOWED)
    name_server.asked.clear()
    allowed = "https://api.test", "https://a.files.test:8443", "http://a.b.files.test"
    assert fetch(sandbox, *allowed) == [PUBLIC] * 3
    no_such_host = "6"
    assert fetch(sandbox, "http://other.test", "http://files.test") == [no_such_host] * 2
    by_tcp = "RES_OPTIONS=use-vc getent hosts api.test other.test || true"
    assert run(sandbox, by_tcp).split() == [PUBLIC, "api.test"]
    assert set(name_server.asked) == {"api.test", "a.files.test", "a.b.files.test"}
    assert "refused to look up other.test" in log_of(node, sandbox)
    assert sandbox.get_info().network["allow_out"] == ALLOWED["allow_out"]
    assert "100% packet loss" in run(sandbox, f"ping -c 1 {PUBLIC} || true")


def test_a_forged_name_or_address_gains_nothing(node, sites, tidy):
    sandbox = node.create(network=ALLOWED)
    run(sandbox, f"echo {OTHER_PUBLIC} api.test other.test >>/etc/hosts", user="root")
    sites.seen.clear()
    forged = "https://api.test", f"-H 'Host: api.test' http://{OTHER_PUBLIC}"
    assert fetch(sandbox, *forged) == [PUBLIC] * 2
    refused = "https://other.test", "http://other.test", f"-k https://{PUBLIC}", f"http://{PUBLIC}"
    assert all(map(str.isdigit, fetch(sandbox, *refused)))
    assert call(
        sandbox,
        f"statuses('api.test', 80, None, {get('api.test')!r}, {get('other.test')!r})",
        f"statuses('api.test', 80, None, {get('api.test', target='http://other.test/')!r})",
        f"talk('{PUBLIC}', {PORT}, 'hello\\n')",
    ) == ["200 502", "refused", "refused"]
    assert {(x.address, x.headers["host"]) for x in sites.seen} == {(PUBLIC, "api.test")}
    log = log_of(node, sandbox)
    assert "refused a connection to other.test:443: allow_out does not have it" in log
    assert f"to {PUBLIC}:{PORT}: it named no host" in log


def test_an_allowed_name_does_not_open_a_denied_address(node, tidy):
    sandbox = node.create(network=ALLOWED | {"deny_out": [ALL_TRAFFIC, OTHER_PUBLIC]})
    ports = {"agent": 49983, "gateway": 3128, "resolver": 53}
    with fake_network.greeter("0.0.0.0"):
        calls = (
            f"talk('{PUBLIC}', {ports.get(name, PORT)}, {get(f'{name}.files.test')!r})"
            for name in TRAPS
        )
        assert call(sandbox, *calls) == ["refused"] * len(TRAPS)
    log = log_of(node, sandbox)
    assert all(re.search(rf"{name}\.files\.test:\d+: .*{to}", log) for name, to in TRAPS.items())


def test_names_hold_across_fork_pause_and_changes(node, tidy):
    source = node.create()
    source.update_network(ALLOWED)
    (child,) = source.fork()
    child.pause()
    source.update_network({"allow_out": ["other.test"], "allow_internet_access": False})
    both = "http://api.test", "http://other.test"
    assert fetch(child.connect(), *both) == [PUBLIC, "6"]
    assert fetch(source, *both) == ["6", OTHER_PUBLIC]
    source.update_network({})
    assert fetch(source, *both) == [PUBLIC, OTHER_PUBLIC]


def test_a_change_cuts_the_connections_to_a_name_that_it_denies_and_no_others(node, tidy):
    sandbox = node.create(network=ALLOWED)
    ask = f"printf {shlex.quote(get('api.test'))} >&3 && read -r -d . -u 3 && read -r -N 8 -u 3"
    talk = f"exec 3<>/dev/tcp/api.test/80; while {ask}; do echo ok; read; done; exit 7"
    talker = sandbox.commands.run(talk, background=True, stdin=True, timeout=WAIT_TIMEOUT)
    output = (text.strip() for text, _, _ in talker if text and text.strip())
    assert next(output) == "ok"
    for network in ALLOWED | {"allow_out": ["api.test"]}, {}:
        sandbox.update_network(network)
        talker.send_stdin("\n")
        assert next(output) == "ok"
    sandbox.update_network(ALLOWED | {"allow_out": ["other.test"]})
    talker.send_stdin("\n")
    assert list(output) == []
    with pytest.raises(CommandExitException):
        talker.wait()


def test_a_rule_sets_headers_and_no_secret_gets_out(node, sites, secret, tidy):
    headers = {"Authorization": f"Bearer {Secret.fill(secret)}", "X-Run": "42"}
    sandbox = node.create(network=ALLOWED | rule(**headers))
    sites.seen.clear()
    own = "-H 'authorization: mine' -H 'X-Other: kept'"
    urls = "https://api.test", "https://api.test:8443", "https://a.files.test", "http://api.test"
    assert fetch(sandbox, *(f"{own} {url}" for url in urls)) == [PUBLIC] * 4
    got = [
        (x.headers["authorization"], x.headers.get("x-run"), x.headers["x-other"])
        for x in sites.seen
    ]
    assert got == [(f"Bearer {VALUE}", "42", "kept")] * 2 + [("mine", None, "kept")] * 2
    # Only the rule's domain is intercepted.
    of_sites = (f"--cacert /tmp/ca.pem --capath /tmp https://{x}.test" for x in ("a.files", "api"))
    assert fetch(sandbox, *of_sites) == [PUBLIC, "60"]

    sites.seen.clear()
    tls = "'api.test', 443, 'api.test'"
    assert call(
        sandbox,
        f"statuses({tls}, {get('api.test')!r}, {get('API.test:443')!r}, {get('a.files.test')!r})",
        f"statuses({tls}, {get('api.test', 'TRACE')!r})",
        f"statuses({tls}, {get('api.test', target='https://other.test/')!r})",
        "duplex('api.test')",
        f"websocket('api.test', {WEBSOCKET_PORT})",
    ) == ["200 200 502", "502", "502", "echoed", "echoed"]
    assert [x.path for x in sites.seen] == ["/", "/", "/duplex", "/chat"]
    assert {x.headers["authorization"] for x in sites.seen} == {f"Bearer {VALUE}"}
    assert "content-length" not in sites.seen[2].headers

    sandbox.pause()
    assert sandbox.get_info().network["rules"] == rule(**headers)["rules"]
    replies = [node.api.get(path).text for path in ("/secrets", "/audit", "/v2/sandboxes")]
    assert VALUE not in "".join(
        [*replies, str(node.info(sandbox)), log_of(node, sandbox), node.log]
    )
    records = (x for x in node.store.rglob("*") if x.is_file() and x.parent.name != "layers")
    assert not [path for path in records if VALUE.encode() in path.read_bytes()]


def test_a_secrets_new_version_and_its_end_reach_a_running_sandbox(node, sites, tidy):
    options = options_of(node)
    plain = Secret.create("plain", "one", **options)
    hidden = Secret.create("hidden", "unseen", randomized_placeholder=True, **options)
    sandbox = node.create(envs={"KEY": Secret.fill(hidden)})
    sandbox.update_network(rule("*.files.test", A=Secret.fill(plain), B=Secret.fill(hidden)))
    assert sandbox.get_info().network["rules"] == rule("*.files.test", A=plain.placeholder)["rules"]

    def sent(header):
        assert fetch(sandbox, f'-H "{header}" https://a.files.test') == [PUBLIC]
        return sites.seen[-1].headers["a"], sites.seen[-1].headers.get("b")

    assert sent("B: $KEY") == ("one", "unseen")
    assert Secret.update("plain", "two", **options).version == 2
    assert sent("B: a guess") == ("two", None)
    assert Secret.destroy(plain.secret_id, **options)
    assert "secret 'plain' was not found" in fetch(sandbox, "https://a.files.test")[0]


def test_rules_verify_the_server_grant_nothing_and_leave_other_protocols_alone(node, sites, tidy):
    rules = rule("*.test", A="b")
    sandbox = node.create(network=rules | {"deny_out": [OTHER_PUBLIC]})
    sites.seen.clear()
    bad_certificate, denied, forged, other_port = fetch(
        sandbox,
        "https://uncertified.test",
        "https://other.test",
        f"--resolve other.test:443:{PUBLIC} https://other.test",
        "https://api.test:8443",
    )
    assert "the certificate of uncertified.test is not valid" in bad_certificate
    assert (denied, other_port) == ("7", PUBLIC)
    assert f"the address {OTHER_PUBLIC} is denied" in forged
    assert [x.headers["a"] for x in sites.seen] == ["b"]
    assert call(
        sandbox, f"talk('api.test', {BANNER_PORT}, '')", f"talk('api.test', {BANNER_PORT}, 'bye')"
    ) == [r"b'220 ready\n'", r"b'220 ready\nBYE'"]


def test_a_proxy_gets_what_is_allowed_and_nothing_goes_around_it(node, sites, secret, tidy):
    login = {"username": "me", "password": "hunter2"}
    proxy = {"address": f"proxy.test:{PROXY_PORT}", **login}
    allowed = {"allow_out": ["*.files.test", "api.test", PUBLIC], "deny_out": [ALL_TRAFFIC]}
    sandbox = node.create(network=allowed | {"egress_proxy": proxy} | rule(A=Secret.fill(secret)))
    sites.proxied.clear()
    urls = "https://api.test", "http://unknown.files.test", f"http://{PUBLIC}"
    assert fetch(sandbox, *urls) == [OTHER_PUBLIC] * 3
    assert sites.seen[-3].headers["a"] == VALUE
    refused = f"http://{OTHER_PUBLIC}", "http://private.files.test"
    assert all(map(str.isdigit, fetch(sandbox, *refused)))
    assert sites.proxied == [("api.test", 443), ("unknown.files.test", 80), (PUBLIC, 80)]
    assert sandbox.get_info().network["egress_proxy"] == {
        "address": proxy["address"],
        "username": "me",
    }

    tls = {"server_name": "proxy.test", "ca_cert": sites.authority.cert_pem.bytes().decode()}
    secure = {"address": f"{OTHER_PUBLIC}:{TLS_PROXY_PORT}", **login}
    sandbox.update_network({"egress_proxy": secure | {"tls": tls}})
    sandbox.pause()
    assert b"hunter2" not in (node.store / "sandboxes" / sandbox.sandbox_id).read_bytes()
    assert fetch(sandbox.connect(), "https://api.test") == [OTHER_PUBLIC]
    for cause, broken in {
        "is not valid": secure | {"tls": True},
        "refused the user name or the password": proxy | {"password": "wrong"},
        "cannot be reached": {"address": f"{OTHER_PUBLIC}:9"},
        f"the address {PRIVATE[0]} is denied": {"address": "private.files.test:1080"},
    }.items():
        sandbox.update_network({"egress_proxy": broken})
        assert fetch(sandbox, "http://api.test")[0].isdigit()
        assert cause in log_of(node, sandbox)


def test_a_sandboxs_own_name_servers_answer_only_allowed_names(node, sites, tidy):
    sandbox = node.create(network=ALLOWED | {"dns_servers": [OWN_NAME_SERVER]})
    asks = (
        f"ask('{OWN_NAME_SERVER}', '{x}')" for x in ("inner.files.test", "api.test", "far.test")
    )
    assert call(sandbox, *asks) == [OTHER_PUBLIC, PUBLIC, "code 3"]
    assert "far.test" not in sites.own_name_server.asked
    assert fetch(sandbox, "https://inner.files.test") == [OTHER_PUBLIC]
    sandbox.update_network(ALLOWED | {"dns_servers": []})
    by_hosts = f"--resolve api.test:80:{OTHER_PUBLIC} http://api.test"
    assert fetch(sandbox, "http://api.test", by_hosts, f"http://{OWN_NAME_SERVER}")[:2] == [
        "6",
        PUBLIC,
    ]
    assert call(sandbox, f"ask('{OWN_NAME_SERVER}', 'api.test')") == ["No route to host"]


@pytest.mark.slow
def test_a_sandboxs_own_name_servers_are_open_only_for_dns(node, tidy):
    sandbox = node.create(network=ALLOWED | {"dns_servers": [OWN_NAME_SERVER]})
    other_port = f"talk('{OWN_NAME_SERVER}', {PORT}, 'hello\\n')"
    assert call(sandbox, other_port) == ["refused"]
    unfiltered = {"allow_out": ["api.test", "169.254.0.1"], "dns_servers": [OWN_NAME_SERVER]}
    sandbox.update_network(ALLOWED | unfiltered)
    assert call(sandbox, other_port, f"ask('{OWN_NAME_SERVER}', 'far.test')") == ["refused", PUBLIC]
    run(sandbox, f"echo nameserver {OWN_NAME_SERVER} >/etc/resolv.conf", user="root")
    assert run(sandbox, "RES_OPTIONS=use-vc getent hosts far.test").split()[0] == PUBLIC


def publish_package(folder):
    with zipfile.ZipFile(wheel := io.BytesIO(), "w") as archive:
        archive.writestr("cowsay.py", "")
        about = "Metadata-Version: 2.1\nName: cowsay\nVersion: 1\n"
        for name, text in {"METADATA": about, "WHEEL": "Wheel-Version: 1.0", "RECORD": ""}.items():
            archive.writestr(f"cowsay-1.dist-info/{name}", text)
    (index := folder / "simple/cowsay").mkdir(parents=True, exist_ok=True)
    (index / "cowsay-1-py3-none-any.whl").write_bytes(wheel.getvalue())


def test_the_guide_installs_a_package_and_calls_a_model_without_its_key(node, sites, tidy):
    publish_package(sites.folder)
    program = "".join(re.findall(r"```python\n(.*?)```", GUIDE.read_text(), re.DOTALL))
    sites.seen.clear()
    env = {**node.variables, "ANTHROPIC_API_KEY": VALUE}
    done = subprocess.run([sys.executable, "-c", program], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Successfully installed cowsay" in done.stdout
    assert VALUE not in done.stdout
    keys = [(x.headers["host"], x.headers.get("x-api-key")) for x in sites.seen]
    assert set(keys) == {("index.example", None), ("api.anthropic.com", VALUE)}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("network", "header"),
    [(ALLOWED, None), (ALLOWED | rule(A="b"), "b")],
    ids=["by name", "by a rule"],
)
def test_git_node_and_python_work(node, sites, tidy, tmp_path, network, header):
    make = "git init -q . && git -c user.name=a -c user.email=a@b commit -qm made --allow-empty"
    make += f" && git update-server-info && cp -rT .git {sites.folder}/repository"
    subprocess.run(make, shell=True, cwd=tmp_path, check=True, env={"PATH": os.defpath})
    (sites.folder / "large").write_bytes(content := os.urandom(8 << 20))
    # Node reads no authority of the system's, so the sites' own is named to it.
    sandbox = node.create(
        network=network, envs={} if header else {"NODE_EXTRA_CA_CERTS": "/tmp/ca.pem"}
    )
    sites.seen.clear()
    show = "require('https').get('https://api.test', reply => reply.pipe(process.stdout))"
    assert run(sandbox, f'node -e "{show}"') == PUBLIC
    assert "made" in run(sandbox, "git clone -q https://api.test/repository r && git -C r log")
    both_ways = (
        "curl -s https://api.test/large | sudo curl -s --data-binary @- https://api.test/md5"
    )
    assert hashlib.md5(content).hexdigest() in run(sandbox, both_ways)
    assert {x.headers.get("a") for x in sites.seen} == {header}


@pytest.mark.slow
def test_pip_with_its_own_authorities_works_through_a_rule_in_an_image_without_any(
    node, sites, tidy
):
    publish_package(sites.folder)
    sandbox = node.create()
    run(sandbox, "rm -r /etc/ssl/certs /usr/local/share/ca-certificates", user="root")
    sandbox.update_network(ALLOWED | rule(A="b"))
    assert "cowsay-1" in run(sandbox, "pip install -i https://api.test/simple cowsay")
    assert int(run(sandbox, "grep -c BEGIN $REQUESTS_CA_BUNDLE")) > 100
    # The authority outlasts an upgrade of the system's.
    run(sandbox, "update-ca-certificates --fresh", user="root")
    assert fetch(sandbox, "https://api.test") == [PUBLIC]


def sockets_in_slot(node, sandbox):
    """The node's descriptors for one sandbox. Their total moves with the warm pool."""
    tables = (Path(f"/proc/{node.vmm_of(sandbox)}/net/{x}").read_text() for x in ("tcp", "udp"))
    inodes = (line.split()[9] for table in tables for line in table.splitlines()[1:])
    return {f"socket:[{inode}]" for inode in inodes} & set(descriptors(node.pid))


@pytest.mark.slow
def test_a_flood_of_connections_is_bounded_and_ends_with_its_sandbox(node, tidy):
    flooder, neighbour = node.create(network=ALLOWED), node.create(network=ALLOWED)
    assert call(flooder, f"hold('api.test', {MAX_CONNECTIONS + 50})") == [str(MAX_CONNECTIONS)]
    assert f"{MAX_CONNECTIONS} are open" in log_of(node, flooder)
    flooder.commands.run("python3 /tmp/client.py \"hold('api.test', 10**6)\"", background=True)
    eventually(lambda: len(sockets_in_slot(node, flooder)) > 2 * MAX_CONNECTIONS)
    held = sockets_in_slot(node, flooder)
    assert fetch(neighbour, "https://api.test") == [PUBLIC]
    flooder.kill()
    eventually(lambda: held.isdisjoint(descriptors(node.pid)))


def test_ports_that_speak_tls_and_ports_that_stay_private(node, sites, tidy):
    sandbox = node.create(network={"https_ports": [8443, 8000], "expose_localhost_ports": False})
    sandbox.files.write(
        "/tmp/key.pem", sites.authority.issue_cert("x").private_key_and_cert_chain_pem.bytes()
    )
    start_server(sandbox)
    secure = "OPENSSL-LISTEN:8443,fork,cert=/tmp/key.pem,verify=0 TCP:127.0.0.1:8001"
    sandbox.commands.run(f"socat {secure}", background=True, timeout=0)

    def ask(port):
        return httpx.get(node.url, headers=routing(sandbox, port), timeout=WAIT_TIMEOUT)

    eventually(lambda: ask(8443).status_code == 200)
    assert "did not speak TLS" in ask(8000).json()["message"]
    assert {port: ask(port).status_code for port in range(8001, 8007)} == {
        port: 200 if port == 8003 else 502 for port in range(8001, 8007)
    }
    shown = sandbox.get_info().network
    assert (shown["https_ports"], shown["expose_localhost_ports"]) == ([8443, 8000], False)


JS_ROLLOUT = """
const { ALL_TRAFFIC, Sandbox, Secret } = require('e2b')
async function main(value, timeoutMs) {
  await Secret.create('from-js', value)
  const headers = { Authorization: `Bearer ${Secret.fill('from-js')}` }
  const rules = { 'api.test': [{ transform: { headers } }] }
  const network = { allowOut: ['api.test'], denyOut: [ALL_TRAFFIC], rules }
  const sandbox = await Sandbox.create({ network })
  const script = 'curl -s https://api.test; curl -s https://other.test || echo " $?"'
  console.log((await sandbox.commands.run(script, { timeoutMs })).stdout)
}
main(process.argv[1], 1000 * process.argv[2])
"""


@pytest.mark.slow
def test_the_javascript_sdk_sets_names_rules_and_secrets(node, sites, tidy):
    command = [SDKS / "node/bin/node", "-e", JS_ROLLOUT, VALUE, str(WAIT_TIMEOUT)]
    env = {**node.variables, "NODE_PATH": str(SDKS / "js/node_modules")}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.stdout.split() == [PUBLIC, "6"], done.stderr
    assert sites.seen[-1].headers["authorization"] == f"Bearer {VALUE}"


@pytest.mark.slow
def test_a_harbor_task_reaches_only_its_allowed_hosts(node, tmp_path):
    files = {
        "task.toml": 'network_mode = "allowlist"\nallowed_hosts = ["api.test", "*.files.test"]',
        "environment/Dockerfile": "FROM e2bdev/base",
        "solution/solve.sh": "curl -s http://{api,a.files,other}.test >/tmp/got",
        "tests/test.sh": f"[[ $(tr -d '\\n' </tmp/got) == {PUBLIC * 2} ]]",
    }
    write_task(tmp_path / "tasks/task", "", files)
    assert list(map(outcome, run_job(node, tmp_path, "job", "--agent=oracle"))) == [1]


@pytest.mark.slow
def test_an_images_entrypoint_already_runs_under_the_rules(node, sites, tidy, tmp_path):
    probe = "wget -qO- http://api.test; wget -qO- http://other.test; cat $SSL_CERT_FILE"
    config = {"Cmd": ["sh", "-c", f"({probe}) >/got; touch /done; sleep 9999"]}
    with serve_registry(tmp_path, tmp_path / "storage") as registry:
        network = {"allowOut": ["api.test"], "denyOut": [ALL_TRAFFIC], **rule(A="b")}
        body = {"runEntrypoint": True, "readyCmd": "test -e /done", "network": network}
        image = registry.push("box", busybox_layer(), config=config)
        reply = node.api.post("/sandboxes-cold", json={"image": image, **body})
    got = node.connect(reply.raise_for_status().json()["sandboxID"]).files.read("/got")
    assert got.startswith(PUBLIC) and OTHER_PUBLIC not in got
    assert "BEGIN CERTIFICATE" in got
