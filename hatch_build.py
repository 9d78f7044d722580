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
        for script in "scripts/build-agent", "scripts/build-spawn":
            if subprocess.run(["sh", Path(self.root, script)]).returncode != 0:
                self.app.abort(
                    f"Cannot compile with {script}. If the compiler or the static C library is "
                    "missing, run `apt-get install gcc libc6-dev`."
                )
        # Neither uses Python's headers, so they tie the wheel to a CPU and not to a Python.
        build_data["tag"] = "py3-none-linux_x86_64"
        build_data["pure_python"] = False
        build_data["artifacts"] += "/aenv/vm/agent/agent", "/aenv/vm/isolation/libspawn.so"
