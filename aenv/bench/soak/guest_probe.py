"""A process in the guest that holds bytes in memory, and reports digests of them and of files."""

import hashlib

from e2b import Sandbox

from aenv.bench.soak.model import Contents
from aenv.config import KIB

PART_SIZE = 256 * KIB
MEMORY, FILES = 0, (1, 2, 3)  # The parts.
COMMAND_TIMEOUT = 120
UNREADABLE: Contents = ()  # What it reports if the disk gives an error.

FOLDER = "/home/user"
START = f"python3 {FOLDER}/probe.py"
# Bash alone, since starting a program is slow in an emulated guest.
ASK = "exec 3<>/dev/tcp/127.0.0.1/7007 && echo {seed} >&3 && read -r answer <&3 && echo $answer"

_PROGRAM = f"""
import contextlib, hashlib, mmap, os, socket

def on_disk(part):
    # Past the guest's page cache, or RAM could cover for a wrong disk.
    with mmap.mmap(-1, 2 * {PART_SIZE}) as buffer:
        file = os.open(f"{FOLDER}/part{{part}}", os.O_RDONLY | os.O_DIRECT | os.O_CREAT)
        try:
            return buffer[: os.readv(file, [buffer])]
        finally:
            os.close(file)

memory = b""
server = socket.create_server(("127.0.0.1", 7007))
print("ready", flush=True)
while True:
    with contextlib.suppress(ConnectionError), server.accept()[0] as caller:
        if seed := caller.recv(64).strip():
            memory, parts = hashlib.shake_128(seed).digest({PART_SIZE}), []
        else:
            try:
                parts = [memory, *map(on_disk, {FILES})]
            except OSError:
                parts = []
        digests = (hashlib.sha1(part).hexdigest()[:16] for part in parts)
        caller.sendall(" ".join(digests).encode() + b"\\n")
"""


def digest(content: bytes) -> str:
    return hashlib.sha1(content).hexdigest()[:16]


def pattern(seed: int) -> bytes:
    return hashlib.shake_128(str(seed).encode()).digest(PART_SIZE)


def install(sandbox: Sandbox) -> Contents:
    """Start the probe, and return its contents. Every part begins empty."""
    sandbox.files.write(f"{FOLDER}/probe.py", _PROGRAM)
    handle = sandbox.commands.run(START, background=True, timeout=0)
    next(iter(handle))
    handle.disconnect()
    return (digest(b""),) * (1 + len(FILES))


def change(sandbox: Sandbox, part: int, seed: int) -> None:
    """Make the part hold `pattern(seed)`, wholly or not at all. Nothing is synced."""
    if part == MEMORY:
        sandbox.commands.run(ASK.format(seed=seed), timeout=COMMAND_TIMEOUT)
    else:
        sandbox.files.write(f"{FOLDER}/incoming", pattern(seed))
        sandbox.files.rename(f"{FOLDER}/incoming", f"{FOLDER}/part{part}")


def read(sandbox: Sandbox) -> Contents:
    return tuple(sandbox.commands.run(ASK.format(seed=""), timeout=COMMAND_TIMEOUT).stdout.split())
