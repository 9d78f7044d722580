"""The runner's entry point. It waits in the machine's snapshot, with everything imported."""

import base64
import json
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

from aenv.copy_rules import Tree
from aenv.errors import AenvError
from aenv.template.builds.runner import container, copying, download, owners
from aenv.template.builds.runner.request import SCRATCH, UPLOADS, Request
from aenv.vm import linux

ROOT = Path("/mnt/root")
# Mount points that a sandbox's agent makes, and what mkfs does.
NOT_ARCHIVED = (".aenv", "run/e2b", "lost+found")


def serve(request: Request) -> None:
    if request.action == "resize":
        return _check_call("resize2fs", "-f", request.root, f"{request.size >> 10}k")
    with ExitStack() as mounts:
        _mount(mounts, request.root, ROOT)
        if request.action == "archive":
            return _write_archive()
        sources = {n: _mount(mounts, device, f"/mnt/stage{n}") for n, device in request.stages}
        caches = {
            name: _mount(mounts, device, f"/mnt/cache{number}")
            for number, (name, device) in enumerate(request.caches)
        }
        secrets = {name: base64.b64decode(value) for name, value in request.secrets}

        def open_source(source: int | str) -> Tree:
            if isinstance(source, int):
                return sources[source]
            Path(UPLOADS, source).mkdir(parents=True, exist_ok=True)
            return Tree(f"{UPLOADS}/{source}")

        root = Tree(str(ROOT))
        for step in request.steps:
            match step.kind:
                case "mkdir":
                    owner = owners.find_owner(root, step.owner)
                    copying.make_directories(root, step.path, owner)
                case "copy":
                    copying.copy(step, open_source(step.source), root)
                case "download":
                    print(download.download(step, root), file=sys.stderr)
                case "run":
                    container.run(step, root, container.Inputs(open_source, caches, secrets))
    return None


def _mount(mounts: ExitStack, device: str, folder: Path | str) -> Tree:
    Path(folder).mkdir()
    linux.mount(device, Path(folder), "ext4", linux.MS_NOATIME, "noinit_itable")
    mounts.callback(linux.unmount, Path(folder), lazily=False)
    return Tree(str(folder))


def _write_archive() -> None:
    pax = "--pax-option=exthdr.name=%d/PaxHeaders/%f,delete=atime,delete=ctime"
    _check_call(
        *("tar", "--create", f"--directory={ROOT}", "--sort=name", "--blocking-factor=128"),
        *("--format=posix", pax, "--numeric-owner", "--xattrs", "--xattrs-include=*"),
        *("--anchored", *(f"--exclude=./{name}" for name in NOT_ARCHIVED), "."),
    )


def _check_call(*argv: str) -> None:
    done = subprocess.run(argv, stderr=subprocess.PIPE, text=True, errors="replace")
    if done.returncode:
        raise AenvError(f"{argv[0]} failed: {done.stderr.strip()[-1000:]}")


def main() -> None:
    # Only the runner knows of this mount, so no capture waits for its files to be written out.
    _mount(ExitStack(), sys.argv[1], SCRATCH)
    print("ready", flush=True)
    request = json.loads(sys.stdin.readline(), object_hook=lambda x: SimpleNamespace(**x))
    try:
        serve(request)
    except AenvError as error:
        sys.exit(str(error))
    except OSError as error:
        path = os.fsdecode(error.filename2 or error.filename or "").removeprefix(str(ROOT))
        sys.exit(f"{path}: {error.strerror}" if path else str(error))
    sys.stderr.flush()
    os._exit(0)  # Python's own clean-up is slow under emulation.


if __name__ == "__main__":
    main()
