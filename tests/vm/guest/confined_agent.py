"""The agent under ASan and UBSan, as PID 1 of namespaces of its own, on a root that is in RAM."""

import io
import os
import socket
import subprocess
import tarfile
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from aenv.vm.guest import Guest
from aenv.vm.guest.link import Link
from fuzz.sanitized import AGENT, SANITIZERS
from tests.vm.guest.redirected_socket import RedirectedSocket

FIRST_RELEASE = "8b74cfc"
FIRST_UID = (
    2_100_000_000  # Of those that the agent's users are on the host, where they own nothing.
)
ECHO_PORT = 7

# Only /work can be written. The host lends its programs and a few devices.
_ENTER_ROOT = f"""set -e
mount -t tmpfs -o size=16m,mode=755 root "$1"; cd "$1"; cp "$2" agent; chmod 755 agent
mkdir usr proc dev dev/pts work old; mkfifo -m 666 dev/fifo; ln -s pts/ptmx dev/ptmx
for name in bin sbin lib lib64; do ln -s usr/$name $name; done
for name in null zero full urandom; do : > dev/$name; mount --bind /dev/$name dev/$name; done
mount --bind -o ro /usr usr; mount -t proc proc proc; mount -t devpts -o ptmxmode=666 pts dev/pts
mount -t tmpfs -o size=32m,mode=755,uid={FIRST_UID},gid={FIRST_UID} work work
pivot_root . old; umount --lazy old; exec /agent
"""


def first_release_source(folder: Path) -> Path:
    """Unpack the first release's agent from the history, with the script that builds it."""
    command = ["git", "archive", FIRST_RELEASE, "aenv/vm/agent", "scripts/build-agent"]
    done = subprocess.run(command, cwd=AGENT.parents[2], capture_output=True)
    if done.returncode:
        pytest.skip("this checkout lacks the history")
    with tarfile.open(fileobj=io.BytesIO(done.stdout)) as archive:
        archive.extractall(folder)
    return folder / "aenv/vm/agent"


def compile_agent(program: Path, source: Path = AGENT, *flags: str) -> Path:
    kept = [path for path in source.glob("*.c") if path.name not in ("boot.c", "network.c")]
    wrapped = "-Wl,--wrap=pthread_attr_setstacksize,--wrap=clone"
    options = ["-std=gnu11", "-g1", f"-I{source}", wrapped]
    stand_in = Path(__file__).with_name("no_machine.c")
    subprocess.run(
        ["cc", *options, *SANITIZERS, *flags, "-o", program, stand_in, *kept], check=True
    )
    return program


class ConfinedAgent:
    def __init__(self, program: Path) -> None:
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        (root := program.with_name("root")).mkdir(exist_ok=True)
        with socket.create_server(("127.0.0.1", 0)) as listener:
            address = listener.getsockname()
            namespaces = ["unshare", "--mount", "--pid", "--fork", "--kill-child"]
            ending_with_us = ["setpriv", "--pdeathsig", "KILL"]
            self._parent = subprocess.Popen(
                [*ending_with_us, *namespaces, "sh", "-c", _ENTER_ROOT, "sh", root, program],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._errors,
                pass_fds=[listener.fileno()],
                env={
                    "PATH": "/usr/sbin:/usr/bin",
                    "LISTENER": str(listener.fileno()),
                    "ASAN_OPTIONS": "detect_leaks=0",
                },
            )
        with self._parent.stdin as stdin, self._parent.stdout as stdout:
            assert stdout.read(1) == b"\n", self.report
            (self._process,) = psutil.Process(self._parent.pid).children()
            for name in "uid_map", "gid_map":
                Path(f"/proc/{self._process.pid}/{name}").write_text(f"0 {FIRST_UID} 65536")
            stdin.write(b"\n")
        self.link = Link(lambda: RedirectedSocket(address))
        self.guest = Guest(lambda: RedirectedSocket(address))

    @property
    def report(self) -> str:
        """What the sanitizers have found."""
        return os.pread(self._errors.fileno(), 1 << 16, 0).decode(errors="replace")

    def count_descriptors(self) -> int:
        return self._process.num_fds()

    def close(self) -> None:
        self.link.close()
        self.guest.close()
        with suppress(psutil.NoSuchProcess):  # Some tests end it.
            self._process.kill()
        self._parent.wait()
        self._errors.close()
