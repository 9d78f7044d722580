"""What makes starts fast and guests small must change nothing that a user can see."""

import os
import re
import signal
from pathlib import Path

import pytest
import trio

from aenv.storage.records import Manifest
from aenv.storage.stores.directory import DirectoryStore
from aenv.storage.table import Table
from tests.support.harness import eventually, run

pytestmark = pytest.mark.vm

FILL = "import os, sys; data = os.urandom(1 << 20) * int(sys.argv[1])"
# Each page is marked with its number, so that a stale or a misplaced one shows.
KEEPER = """
import os, sys
pages = [n.to_bytes(4, 'big') * 1024 for n in range(8192)]
while True:
    open('ask').read()
    good = all(page == n.to_bytes(4, 'big') * 1024 for n, page in enumerate(pages))
    open('answer', 'w').write(str(good))
"""


def private_mib(vmm):
    status = Path(f"/proc/{vmm}/status").read_text()
    return int(re.search(r"RssAnon:\s+(\d+)", status)[1]) >> 10


def fields_of(node, sandbox, operation):
    entries = node.api.get(f"/v2/sandboxes/{sandbox.sandbox_id}/logs").json()["logs"]
    return [each["fields"] for each in entries if each["fields"].get("operation") == operation]


def test_a_spare_vmm_becomes_a_sandbox_like_any_other(start_node):
    node = start_node(pool_size=2)
    for _ in range(3 * len(node.workers())):
        node.create().kill()
    eventually(lambda: node.describe()["spareVMMs"] == len(node.spare_vmms()) == 2)
    spares = node.spare_vmms()
    sandboxes = [node.create(envs={"MINE": str(number)}) for number in range(2)]
    assert node.vmms() == spares
    for number, sandbox in enumerate(sandboxes):
        assert run(sandbox, "echo $MINE $E2B_SANDBOX_ID") == f"{number} {sandbox.sandbox_id}"
    assert len({run(each, "head -c 16 /dev/urandom | base64") for each in sandboxes}) == 2

    # One that died while it waited is passed over.
    eventually(lambda: node.describe()["spareVMMs"] == 2)
    for pid in (killed := node.spare_vmms()):
        os.kill(pid, signal.SIGKILL)
    eventually(lambda: not killed & node.children().keys(), "the node to reap them")
    assert run(node.create(), "echo ok") == "ok"


def test_the_log_says_where_the_time_of_each_operation_went(node, sandbox):
    sandbox.fork()
    sandbox.pause()
    sandbox.connect()
    for operation in "start", "capture", "pause", "resume":
        (fields,) = fields_of(node, sandbox, operation)
        assert float(fields["vmmMs"]) > 0
        assert ("stallMs" in fields) == (operation in ("capture", "pause"))
    assert float(fields["guestMs"]) > 0


def test_templates_and_pauses_keep_their_working_set(node, sandbox):
    manifests = Table(DirectoryStore(node.store), Manifest)

    def working_set():
        memory = trio.run(manifests.get, node.info(sandbox)["lastSnapshotID"]).record.memory
        return {block for run in memory.working_set for block in range(*run)}

    of_template = working_set()
    assert 256 < len(of_template) < (64 << 20) // 4096
    run(sandbox, "python3 -c pass")
    sandbox.pause()
    assert working_set() > of_template


@pytest.mark.slow
def test_freed_memory_and_idle_page_cache_go_back_to_the_host_and_nothing_else_does(start_node):
    node = start_node(metrics_interval="1s", reclaim_after="1s")
    sandbox, witness = node.create(), node.create()
    sandbox.files.write("keeper.py", KEEPER)
    run(sandbox, "mkfifo ask answer")
    sandbox.commands.run("python3 keeper.py", background=True, timeout=0)

    def keeps_its_pages():
        return run(sandbox, "echo > ask; cat answer") == "True"

    def swells_and_shrinks(command):
        assert keeps_its_pages()
        vmm = node.vmm_of(sandbox)
        run(sandbox, command)
        swollen = private_mib(vmm)
        eventually(lambda: private_mib(vmm) < swollen - 64, "the memory to come back")
        assert keeps_its_pages()
        sandbox.pause()
        node.lose_cache()
        sandbox.connect()

    swells_and_shrinks(f"python3 -c '{FILL}' 160")
    swells_and_shrinks(
        f'python3 -c \'{FILL}; [open("big", "ab").write(data) for _ in range(8)]\' 16'
    )
    assert keeps_its_pages()
    assert run(sandbox, "stat -c %s big") == str(128 << 20)
    # The file of RAM that both began on is shared, and must have no holes punched in it.
    assert run(witness, "python3 -c 'print(6 * 7)'") == "42"
