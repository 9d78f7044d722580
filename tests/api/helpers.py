"""Helpers that several modules of the API tests share."""

import json
import subprocess
import sys
from pathlib import Path

from tests.api import guest_server
from tests.support.harness import BASE_CPUS, WAIT_TIMEOUT

SDKS = Path(sys.prefix, "sdks")
SMOKE_TEST = Path(__file__).with_name("sdk_smoke")  # Without its suffix.

ODD_METADATA = {
    "a b": "x y",
    "quote\"'": '"it\'s"',
    "100%": "%20%zz",
    "ключ": "値 🙂",
    "&=+": "a&b=c+d",
}


def start_server(sandbox, module=guest_server):
    sandbox.files.write("/tmp/server.py", Path(module.__file__).read_text())
    server = sandbox.commands.run("exec python3 -S /tmp/server.py", background=True, timeout=0)
    assert next(iter(server))[0].strip() == "ready"
    server.disconnect()


def routing(sandbox, port=8000):
    return {"E2b-Sandbox-Id": sandbox.sandbox_id, "E2b-Sandbox-Port": str(port)}


def pages(paginator):
    found = []
    while paginator.has_next:
        found.append(paginator.next_items())
    return found


def end_reason(node, sandbox):
    return node.info(sandbox).get("endReason")


def run_smoke_test(sdk, variables, script=SMOKE_TEST):
    """Run an SDK's smoke test in a process that has only these variables."""
    command = {
        "python": [sys.executable, f"{script}.py"],
        "python-2.45": [SDKS / "python-2.45/bin/python", f"{script}.py"],
        "javascript": [SDKS / "node/bin/node", f"{script}.mjs"],
    }[sdk]
    assert Path(command[0]).exists(), "run scripts/install-sdks"
    env = {**variables, "NODE_PATH": str(SDKS / "js/node_modules")}
    arguments = [str(WAIT_TIMEOUT), json.dumps(ODD_METADATA), str(BASE_CPUS)]
    result = subprocess.run([*command, *arguments], env=env, capture_output=True, text=True)
    assert result.stdout == "done\n", result.stderr
