"""`aenv doctor` on hosts that are healthy, and on hosts that are broken in a known way."""

import json
import os
import signal
import subprocess
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest
import trio
from typer.main import get_command

from aenv.cli import app
from aenv.cli.doctor import firewall, host, peers, store
from aenv.cli.doctor.command import print_findings
from aenv.cli.doctor.findings import Finding, run_check
from aenv.config import Address, Config
from aenv.p2p.frames.tls_port import listen
from aenv.p2p.transport.endpoint import open_transport
from aenv.storage.records import Lease
from aenv.storage.stores.directory import DirectoryStore
from aenv.storage.table import Table
from aenv.tasks import first_error
from aenv.vm import linux
from tests.support.harness import AENV, WAIT_TIMEOUT, eventually, free_port, is_alive, run

DOCTOR = [*AENV, "doctor"]


def doctor(*flags, before=(), **variables):
    ended = subprocess.run(
        [*before, *DOCTOR, *flags], env=os.environ | variables, capture_output=True, text=True
    )
    assert ended.stderr == ""
    findings = {each["check"]: Finding(**each) for each in json.loads(ended.stdout)}
    assert ended.returncode == any(each.status == "failed" for each in findings.values())
    # These depend on how this machine is set up. Other tests give them known hosts.
    for name in "limits", "stop":
        assert findings.pop(name).status in ("ok", "warning")
    assert findings.pop("disk").status != "failed"
    return findings


def with_status(status, findings):
    return {name for name, finding in findings.items() if finding.status == status}


def hiding(*folders):
    mounts = "".join(f"mount -t tmpfs -o ro none {folder} && " for folder in folders)
    return ["unshare", "--mount", "sh", "-c", f'{mounts} exec "$@"', "sh"]


def shell(script):
    return subprocess.check_output(["sh", "-ec", script], text=True)


@pytest.mark.vm
def test_it_runs_a_guest_beside_a_node_and_changes_nothing(node, sandbox):
    def state():
        network = shell("ip -o link | cut -d' ' -f2; nft list tables")
        files = node.home.glob(".*"), node.store.glob(".*"), node.store.glob("leases/*")
        return set(network.splitlines()).union(*files)

    before = state()
    findings = doctor("--config", node.home.with_suffix(".toml"))
    assert state() - before == set()
    assert run(sandbox, "echo unharmed") == "unharmed"

    info = node.describe()
    assert findings["kvm"].message.startswith(f"{info['vmm']} {info['vmmVersion']} booted")
    emulated = {"kvm"} if info["vmm"] == "qemu" else set()
    assert with_status("ok", findings) == findings.keys() - emulated
    assert with_status("warning", findings) == emulated
    assert ("no security boundary" in findings["kvm"].message) == bool(emulated)


@pytest.mark.parametrize("name", ["doctor", "config"])
def test_it_takes_every_flag_of_the_node(name):
    def flags(name):
        return {
            flag for each in get_command(app).get_command(None, name).params for flag in each.opts
        }

    assert flags(name) >= flags("serve") >= {"--listen"}


def test_each_fault_is_named_with_its_fix_and_the_rest_is_still_checked(tmp_path):
    findings = doctor(
        *("--home", tmp_path / "new/home"),
        before=hiding("/dev/net", "/sys/fs/cgroup"),
        AENV_ASSETS=str(tmp_path / "nothing"),
    )
    assert with_status("failed", findings) == {"programs", "assets"}
    assert "`modprobe tun`" in findings["programs"].message
    assert "`aenv setup`" in findings["assets"].message
    assert with_status("warning", findings) == {"cgroups"}
    assert "`Delegate=yes`" in findings["cgroups"].message
    assert with_status("skipped", findings) == {"nftables", "fuse", "kvm"}
    assert findings["fuse"].message == "fix programs first"
    assert list(tmp_path.iterdir()) == []


def test_without_privileges_or_a_usable_folder(tmp_path):
    (tmp_path / "file").touch()
    unprivileged = ["setpriv", "--bounding-set=-sys_admin,-net_admin"]
    findings = doctor("--home", tmp_path / "file/home", before=unprivileged)
    assert with_status("failed", findings) == {"home", "privileges", "forwarding", "store"}
    assert with_status("ok", findings) == {"assets"}
    assert "`sudo`" in findings["privileges"].message
    assert "set `store` to another folder" in findings["store"].message


@pytest.mark.vm
def test_stopped_halfway_it_leaves_nothing(tmp_path):
    def descendants(pid):
        try:
            lists = [path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/children")]
        except OSError:
            return []
        children = " ".join(lists).split()
        return children + [each for child in children for each in descendants(child)]

    process = subprocess.Popen([*DOCTOR, "--home", tmp_path / "home"])
    eventually(lambda: list(tmp_path.glob("*/store")), "its block server")
    started = descendants(process.pid)
    process.send_signal(signal.SIGTERM)
    assert process.wait(WAIT_TIMEOUT) == 130
    assert started
    eventually(lambda: not any(map(is_alive, started)), "its children to end")
    assert list(tmp_path.iterdir()) == []


def test_an_old_kernel_is_refused(monkeypatch):
    monkeypatch.setattr("platform.release", lambda: "5.10.0-30-amd64")
    finding = run_check("kernel", partial(host.check_kernel, Config()))
    assert finding[1:] == ("failed", "Linux 5.10.0-30-amd64 is too old; boot 5.12 or later")


@pytest.mark.parametrize(
    ("chain", "first_fix"),
    [
        ("inet firewall through", "nft 'insert rule inet firewall through iifname"),
        ("ip filter FORWARD", "iptables -I FORWARD -i 'aenv+' -j ACCEPT"),
    ],
)
def test_a_forward_policy_of_drop_fails_until_it_is_fixed(chain, first_fix):
    table = chain.rpartition(" ")[0]
    with linux.inside("net"):
        shell(f"""
            nft add table {table}
            nft 'add chain {chain} {{ type filter hook forward priority 0; policy drop; }}'
        """)
        finding = run_check("forwarding", firewall.check)
        problem, *fixes = finding.message.split("\n  ")
        assert finding.status == "failed"
        assert f"dropped in `{chain}`" in problem
        assert fixes[0].startswith(first_fix)

        if table == "ip filter":  # What iptables would add.
            rule = f"nft 'insert rule {chain} %s \"aenv*\" counter accept'"
            fixes = [rule % "iifname", rule % "oifname"]
        shell(fixes[0])
        assert run_check("forwarding", firewall.check).message.count("\n  ") == 1
        shell(fixes[1])
        assert run_check("forwarding", firewall.check).status == "ok"


def test_a_bucket_is_tried_and_left_empty(minio, monkeypatch):
    check = partial(store.check, Config(store=minio.url("doctor")))
    assert run_check("store", check).status == "ok"
    assert minio.sizes("doctor") == {}
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    finding = run_check("store", check)
    assert finding.status == "failed"
    assert "check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY" in finding.message


def check_peers(folder, cluster="127.0.0.1:7000", *, renews=True, **changes):
    """With one peer, which has real endpoints. `changes` are to the contact in its lease."""
    leases = Table(DirectoryStore(folder / "store"), Lease)

    async def answer(transport):
        connections = []  # One that is dropped would close.
        while True:
            handshake = await transport.accept()
            with suppress(trio.BrokenResourceError):
                connections.append(await handshake())

    async def renew(lease):
        while renews:
            await leases.put("peer", lease := lease.replace(beat=lease.beat + 1))
            await trio.sleep(0.05)

    async def check():
        anywhere = Address("127.0.0.1", 0)
        async with open_transport(anywhere) as node, await listen(anywhere) as frames:
            frames_address = str(Address(*frames.socket.getsockname()))
            contact = node.contact.replace(frames_peer_id="unused", frames_address=frames_address)
            lease = Lease(
                node_id="peer", incarnation="1", beat=0, contact=contact.replace(**changes)
            )
            await leases.put("peer", lease)
            await leases.put("left", lease.replace(node_id="left", released=True))
            config = Config(home=folder, **({"cluster": cluster} if cluster else {}))
            with first_error():
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(answer, node)
                    nursery.start_soon(renew, lease)
                    seen = await peers.check(config)
                    nursery.cancel_scope.cancel()
        return seen

    return run_check("peers", check)


def test_a_peer_is_dialled_at_both_ports(tmp_path):
    assert check_peers(tmp_path)[1:] == ("ok", "1 of 1 peers answered at both ports")


def test_a_blocked_port_is_distinguished_from_a_dead_node(tmp_path, monkeypatch):
    monkeypatch.setattr(peers, "DIAL_TIMEOUT", 2)
    closed = f"127.0.0.1:{free_port()}"
    blocked = check_peers(tmp_path, address=closed, frames_address=closed)
    assert blocked.status == "failed"
    assert f"silent at UDP {closed} and TCP {closed}\nlet traffic through" in blocked.message

    monkeypatch.setattr(peers, "DIAL_TIMEOUT", 0.1)
    dead = check_peers(tmp_path, renews=False, address=closed, frames_address=closed)
    assert dead.status == "warning"
    assert "node peer is down" in dead.message


def test_a_missing_or_wrong_cluster_address(tmp_path):
    alone = check_peers(tmp_path, cluster=None)
    assert alone.status == "warning"
    assert "other nodes use the store (peer); to join them, set `cluster`" in alone.message
    wildcard = check_peers(tmp_path, cluster="0.0.0.0:7000")
    assert wildcard.status == "failed"
    assert "is a wildcard" in wildcard.message


def test_on_a_terminal_prose_wraps_and_commands_do_not(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "60")
    command = "  nft" + " word" * 20
    print_findings(iter([Finding("forwarding", "failed", f"{'prose ' * 9}\n{command}")]))
    assert capsys.readouterr().out.splitlines() == [
        "failed   forwarding  prose prose prose prose prose prose",
        "                     prose prose prose",
        f"                     {command}",
        "",
        "To fix: forwarding.",
    ]
