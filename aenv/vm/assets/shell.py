"""Run the host's programs for the recipes."""

import os
import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path

from aenv.errors import HostError

# Setup's programs, each with the package that has it on Debian and Ubuntu.
PROGRAMS = {
    "apt-get": "apt",
    "depmod": "kmod",
    "dpkg-deb": "dpkg",
    "mkfs.ext4": "e2fsprogs",
    "mmdebstrap": "mmdebstrap",
    "setpriv": "util-linux",
    "unshare": "util-linux",
}
LINES_SHOWN_ON_FAILURE = 15


class Shell:
    def __init__(self, on_line: Callable[[str], None]) -> None:
        self._on_line = on_line
        self._path = f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin"

    def missing_packages(self) -> set[str]:
        return {
            package
            for program, package in PROGRAMS.items()
            if shutil.which(program, path=self._path) is None
        }

    def run(self, *command: str | Path, cwd: Path | None = None) -> list[str]:
        """Run a program to its end, reporting each line that it prints, and return those lines."""
        lines: list[str] = []
        with subprocess.Popen(
            # Even `kill -9` must leave nobody writing where the next setup will work.
            ["setpriv", "--pdeathsig=KILL", *command],
            cwd=cwd,
            env={**os.environ, "PATH": self._path, "LC_ALL": "C.UTF-8"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        ) as process:
            assert process.stdout is not None
            try:
                for line in process.stdout:
                    lines.append(line.rstrip())
                    self._on_line(lines[-1])
            except BaseException:
                process.kill()
                raise
        if process.returncode != 0:
            tail = "".join(f"\n  {line}" for line in lines[-LINES_SHOWN_ON_FAILURE:])
            raise HostError(
                f"{command[0]} failed with status {process.returncode}:{tail}\n"
                "Fix that and run `aenv setup` again."
            )
        return lines

    def make_ext4(self, image: Path, tree: Path, size: int, *options: str) -> None:
        """Pack a tree into a sparse image.

        A journal or lazy initialisation would have idle guests write blocks that every snapshot
        must then store.
        """
        with image.open("wb") as file:
            file.truncate(size)
        plain = ("-b", "4096", "-m", "0", "-O", "^has_journal", "-E", "lazy_itable_init=0")
        self.run("mkfs.ext4", "-q", *plain, *options, "-d", tree, image)
