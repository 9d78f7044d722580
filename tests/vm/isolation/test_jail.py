"""The jail of a static program, which is what Firecracker is."""

import subprocess
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
import trio

from aenv.errors import HostError
from aenv.vm import linux
from aenv.vm.isolation.cgroups import Cgroup
from aenv.vm.isolation.child_processes import open_launcher
from aenv.vm.isolation.jail import MAX_OPEN_FILES, Jail
from aenv.vm.isolation.jailed_process import JailedProcess, VmmContext
from aenv.vm.network.slots import FIRST_UID

SOURCE = r"""
#include <stdio.h>
#include <sys/resource.h>
#include <unistd.h>
int main(void) {
    struct rlimit files;
    getrlimit(RLIMIT_NOFILE, &files);
    dprintf(1, "%lu %lu\n", files.rlim_cur, files.rlim_max);
    pause();
}
"""


def compile_static(program):
    subprocess.run(["cc", "-static", "-xc", "-", "-o", program], input=SOURCE.encode(), check=True)
    program.chmod(0o755)
    return program


async def test_it_has_its_limit_on_files_from_its_first_instruction(tmp_path):
    program = compile_static(tmp_path / "vmm")
    slot = SimpleNamespace(uid=FIRST_UID, namespace=linux.open_namespace("net"), is_reusable=True)
    async with open_launcher() as launcher:
        jail = Jail(program, [])
        jailed = JailedProcess(VmmContext(launcher, Cgroup.none(), None), jail, slot)
        async with jailed.starting([program], {}):
            await jailed.process.wait_for_output("\n")
            assert jailed.process.output.split() == [str(MAX_OPEN_FILES)] * 2
            root = Path(f"/proc/{jailed.process.pid}/root")
            files = {each.name for each in root.rglob("*") if each.is_file()}  # noqa: ASYNC240
            assert files == {"vmm"}
            (tmp_path / "given").write_text("later")
            await jailed.configure(1, 1 << 20, {"disk": tmp_path / "given"})
            assert (root / "vm/disk").read_text() == "later"
            assert await trio.Path(program).exists()  # No thread that is reused stays in the jail.
        await jailed.aclose()
        jail.close()


def test_a_host_without_threads_gets_a_plain_error(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    with pytest.raises(HostError, match="cannot make a root for VMMs: can't start new thread"):
        Jail(Path("/bin/sh"), [])
