"""Compile the parts in C whenever a wheel is built, which every kind of install does."""

import platform
import subprocess
import sys
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class AgentBuildHook(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if (sys.platform, platform.machine()) != ("linux", "x86_64"):
            return  # No node runs here, and a client needs no agent.
        if not _can_compile():
            self.app.display_warning(
                "This install of aenv is only a client. For a node, run "
                "`apt-get install gcc libc6-dev`, and install it again."
            )
            return
        for script in "scripts/build-agent", "scripts/build-spawn":
            if subprocess.run(["sh", Path(self.root, script)]).returncode != 0:
                self.app.abort(f"Cannot compile with {script}.")
        # Neither uses Python's headers, so they tie the wheel to a CPU and not to a Python.
        build_data["tag"] = "py3-none-linux_x86_64"
        build_data["pure_python"] = False
        build_data["artifacts"] += "/aenv/vm/agent/agent", "/aenv/vm/isolation/libspawn.so"


def _can_compile() -> bool:
    """Whether there is a C compiler with a static library, which a user may not be able to add."""
    probe = "echo 'int main(void) { return 0; }' | \"${CC:-cc}\" -static -x c -o /dev/null -"
    return subprocess.run(["sh", "-c", probe], capture_output=True).returncode == 0
