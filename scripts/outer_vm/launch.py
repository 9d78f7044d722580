"""The host's half of scripts/with-kvm: decide where the command runs, and describe the job.

QEMU emulates AMD's virtualization, so inside an emulated VM the real Firecracker runs on a real
KVM. `boot` starts that VM, and `init` is its first process.
"""

import compileall
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from aenv.config import load_config
from aenv.errors import AenvError, HostError
from aenv.vm.assets import Assets, load_assets
from aenv.vm.assets.kvm import host_has_kvm
from aenv.vm.assets.layout import BOOT_MODULES
from aenv.vm.linux import measure_tsc_khz

HERE = Path(__file__).resolve().parent
CHECKOUT = HERE.parent.parent
RESULTS = CHECKOUT / "results"
# Its clock runs this many times slower than the host's, so that emulated code meets its timeouts.
CLOCK_DIVISOR = 4


def main(command: list[str]) -> int:
    assets = load_assets(load_config(None).assets)
    if assets.firecracker is None:
        raise HostError("found no Firecracker: name it in AENV_FIRECRACKER, or put it on PATH")
    if shutil.which(command[0]) is None:
        raise HostError(f"{command[0]} is not a program")
    RESULTS.mkdir(exist_ok=True)
    os.environ.update(AENV_VMM="firecracker", AENV_FIRECRACKER=str(assets.firecracker))
    if host_has_kvm() and Path("/dev/kvm").exists() and "AENV_OUTER_VM" not in os.environ:
        os.execvp(command[0], command)
    return run_in_outer_vm(command, assets)


def run_in_outer_vm(command: list[str], assets: Assets) -> int:
    if assets.qemu is None:
        raise HostError("found no QEMU: run `apt-get install qemu-system-x86`")
    # Compiling under emulation is slow, and its results would be gone by the next run.
    # Bootstrap has compiled the packages, but aenv may have been edited since.
    compileall.compile_dir(CHECKOUT / "aenv", quiet=2)

    environment = {**os.environ, "AENV_OUTER_VM": "1", "TMPDIR": "/tmp"}
    # The VM has an empty /tmp, into which it carries only what the command is known to need.
    needed = [CHECKOUT, Path.cwd(), assets.folder, assets.firecracker, *command]
    job: dict[str, Sequence[object]] = {
        "virtiofsd": [find_virtiofsd()],
        "qemu": [assets.qemu, *(word for path in assets.qemu_firmware for word in ("-L", path))],
        "kernel": [assets.kernel],
        "block_driver": list((assets.kernel.parent / BOOT_MODULES).glob("*-virtio_blk.ko")),
        "tsc_khz": [measure_tsc_khz() * CLOCK_DIVISOR],
        "tools": [assets.tools],
        "carried": sorted({str(path) for path in needed if is_in_tmp(str(path))}),
        "results": [RESULTS],
        "folder": [Path.cwd()],
        "environment": [f"{name}={value}" for name, value in environment.items()],
        "command": command,
    }
    arrays = "".join(f"{name}=({shlex.join(map(str, words))})\n" for name, words in job.items())
    # When this process ends, however it ends, the namespaces take everything else with them.
    dies_with_parent = ["setpriv", "--pdeathsig=KILL"]
    isolated = ["unshare", "--mount", "--net", "--pid", "--mount-proc", "--kill-child"]
    return subprocess.call(
        [*dies_with_parent, *isolated, HERE / "boot"], env={**os.environ, "JOB": arrays}
    )


def is_in_tmp(word: str) -> bool:
    return word.startswith("/tmp/") and os.access(word, os.F_OK)


def find_virtiofsd() -> str:
    # Debian 12 ships it with QEMU, and later systems by itself.
    found = shutil.which("virtiofsd", path="/usr/libexec:/usr/lib/qemu")
    if found is None:
        raise HostError("found no virtiofsd: run `apt-get install virtiofsd`")
    return found


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except AenvError as error:
        sys.exit(f"with-kvm: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
