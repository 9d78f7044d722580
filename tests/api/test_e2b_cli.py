"""E2B's own CLI: each of its `sandbox` and `template` commands works, or is refused by name."""

import json
import os
import pty
import re
import select
import subprocess
import termios
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

from tests.api.helpers import SDKS
from tests.support.harness import WAIT_TIMEOUT, run

pytestmark = pytest.mark.vm

PROGRAM = [SDKS / "node/bin/node", SDKS / "cli/node_modules/@e2b/cli/dist/index.js"]
GROUPS = "sandbox", "sandbox snapshot", "template"

covered = set()


def covers(group, commands):
    """Declare the commands that a test runs. The `e2b` fixture fails it if one was left out."""
    names = {f"{group} {command}" for command in commands.split()}
    covered.update(names)
    return pytest.mark.parametrize("expected", [names], ids=[group])


class Cli:
    def __init__(self, node, home):
        assert PROGRAM[1].exists(), "run scripts/install-sdks"
        env = {**node.variables, "HOME": str(home), "NO_UPDATE_NOTIFIER": "1", "E2B_TEAM_ID": "a"}
        self.options = {"env": env, "cwd": home}
        self.commands = []

    def __call__(self, command, *more, status=0, stdin=""):
        self.commands.append(command)
        words = [*PROGRAM, *command.split(), *more]
        done = subprocess.run(
            words, input=stdin, capture_output=True, text=True, timeout=WAIT_TIMEOUT, **self.options
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr if status else done.stdout

    def in_terminal(self, command):
        """Wait for the guest's prompt, type a sum and `exit`, and return all that was shown."""
        self.commands.append(command)
        ours, theirs = pty.openpty()
        termios.tcsetwinsize(theirs, (24, 200))
        streams = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)
        process = subprocess.Popen([*PROGRAM, *command.split()], **streams, **self.options)
        os.close(theirs)
        shown, keys = b"", b"echo sum=$((40 + 2)); exit\r"
        try:
            with suppress(OSError):  # How a terminal reports that its program has ended.
                while select.select([ours], [], [], WAIT_TIMEOUT)[0]:
                    shown += os.read(ours, 4096)
                    if keys and b"$ " in shown:
                        os.write(ours, keys)
                        keys = b""
            assert process.wait(WAIT_TIMEOUT) == 0, shown
        finally:
            process.kill()
            os.close(ours)
        return shown.decode()


@pytest.fixture
def e2b(node, tidy, tmp_path, expected):
    yield (cli := Cli(node, tmp_path))
    assert {x for x in expected if not any(each.startswith(x) for each in cli.commands)} == set()


def test_every_command_in_the_help_has_a_test(node, tmp_path):
    def commands_of(group):
        listing = Cli(node, tmp_path)(f"{group} --help").partition("Commands:")[2]
        return {f"{group} {name}" for name in re.findall(r"^  ([\w-]+)", listing, re.MULTILINE)}

    with ThreadPoolExecutor() as pool:
        listed = set().union(*pool.map(commands_of, GROUPS))
    assert {each for each in listed - {*GROUPS} if not each.endswith(" help")} == covered


@covers("sandbox", "logs")
def test_the_log_is_shown_and_filtered(e2b, sandbox):
    shown = e2b(f"sandbox logs {sandbox.sandbox_id} --format json --loggers lifecycle")
    (entry,) = map(json.loads, shown.strip().splitlines())
    assert (entry["level"], entry["operation"]) == ("info", "start")
    assert entry["message"].startswith("started from snapshot")


@covers("template", "list publish unpublish")
def test_templates_are_listed_and_published(node, e2b):
    listed = json.loads(e2b("template list --format json"))
    assert ["base"] in [each["aliases"] for each in listed]
    for command, is_public in ("unpublish", False), ("publish", True):
        e2b(f"template {command} base -y")
        assert node.api.get("/templates/aliases/base").json()["public"] is is_public


@pytest.mark.slow
@covers("sandbox", "create list info exec metrics pause resume kill")
def test_the_life_of_a_sandbox(node, e2b):
    options = "--timeout 3600 --lifecycle.ontimeout pause --lifecycle.autoresume"
    name = e2b(f"sandbox create base --detach {options}").strip()
    assert name in e2b("sandbox list --template base --order asc")
    info = json.loads(e2b(f"sandbox info {name} --format json"))
    assert info["lifecycle"] == {"onTimeout": "pause", "autoResume": True}
    script = "cat; echo $A $USER $PWD; exit 3"
    shown = e2b(f"sandbox exec -u root -c /tmp -e A=a {name}", script, stdin="in\n", status=3)
    assert shown.startswith("in\na root /tmp\n")
    assert re.search(r"CPU.*Memory.*Disk", e2b(f"sandbox metrics {name}"))
    for command, outcome in ("pause", "paused"), ("resume", "running"), ("kill", None):
        e2b(f"sandbox {command} {name}")
        assert node.api.get(f"/sandboxes/{name}").json().get("state") == outcome


@pytest.mark.slow
@covers("sandbox", "create connect logs kill")
def test_terminals_and_following(node, e2b, sandbox):
    assert "sum=42" in e2b.in_terminal(f"sandbox connect {sandbox.sandbox_id}")
    assert "sum=42" in e2b.in_terminal("sandbox create --timeout 3600")
    marked = node.create(metadata={"by": "cli"})
    assert "Killed 1 " in e2b("sandbox kill --all --metadata by=cli")
    assert "ended: killed" in e2b(f"sandbox logs {marked.sandbox_id} --follow")


@pytest.mark.slow
@covers("sandbox snapshot", "create list delete")
def test_snapshots(node, e2b, sandbox):
    sandbox.files.write("note", "kept")
    e2b(f"sandbox snapshot create {sandbox.sandbox_id} --name by-cli")
    assert node.create("by-cli").files.read("note") == "kept"
    listing = f"sandbox snapshot list {sandbox.sandbox_id} --format json"
    (snapshot,) = json.loads(e2b(listing))
    assert "deleted" in e2b(f"sandbox snapshot delete {snapshot['snapshotId']}")
    assert json.loads(e2b(listing)) == []


@pytest.mark.slow
@covers("template", "create delete init migrate")
def test_a_template_from_a_dockerfile(node, e2b, tmp_path):
    (tmp_path / "note").write_text("copied")
    (tmp_path / "e2b.Dockerfile").write_text("FROM e2bdev/base\nCOPY note /n\nRUN cp /n /again\n")
    options = "--cpu-count 2 --memory-mb 512 --min-free-disk-mb 0 --no-cache --ready-cmd true"
    e2b(f"template create from-cli {options} --cmd", "touch /tmp/started")
    assert run(node.create("from-cli"), "cat /again /tmp/started") == "copied"
    e2b("template delete from-cli -y")
    assert node.api.get("/templates/aliases/from-cli").status_code == 404

    # These two only write files.
    e2b("template migrate --name migrated --language python-sync")
    e2b("template init --name new --language python-sync")
    written = {each.relative_to(tmp_path) for each in tmp_path.rglob("template.py")}
    assert written == {Path("template.py"), Path("new/template.py")}
