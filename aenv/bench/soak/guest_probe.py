"""A process in the guest that holds bytes in memory, writes files, and reports their digests."""

import hashlib
import random

from e2b import Sandbox

from aenv.bench.soak.model import UPLOADED, WRITTEN, Contents
from aenv.config import KIB, MIB

PART_SIZE = 256 * KIB
LARGE_SIZE = 96 * MIB  # More than any buffer below the guest.
MEMORY, FILES = 0, (1, 2, 3)  # The parts. A mounted volume adds two.
VOLUME_FILES = WRITTEN, UPLOADED
COMMAND_TIMEOUT = 120
UNREADABLE: Contents = ()  # What it reports if the disk gives an error.

FOLDER = "/home/user"
MOUNT_PATH = "/mnt/volume"
START = f"python3 {FOLDER}/probe.py"
# Bash alone, since starting a program is slow in an emulated guest.
ASK = "exec 3<>/dev/tcp/127.0.0.1/7007 && echo {seed} >&3 && read -r answer <&3 && echo $answer"

_PROGRAM = f"""
import contextlib, hashlib, mmap, os, random, socket

def digest(chunks):
    size, sha1 = 0, hashlib.sha1()
    for chunk in chunks:
        size += len(chunk)
        sha1.update(chunk)
    return f"{{size}}:{{sha1.hexdigest()[:16]}}"

def on_disk(path, flags=0):
    # Past the guest's page cache, or RAM could cover for a wrong disk.
    file = os.open(path, os.O_RDONLY | os.O_DIRECT | flags)
    with mmap.mmap(-1, {MIB}) as buffer, open(file, "rb", buffering=0) as stream:
        while (size := stream.readinto(buffer)) == {MIB}:
            yield buffer
        yield buffer[:size]

def parts():
    yield [memory]
    for part in {FILES}:
        yield on_disk(f"{FOLDER}/part{{part}}", os.O_CREAT)
    if os.path.ismount("{MOUNT_PATH}"):
        for part in {VOLUME_FILES}:
            yield on_disk(f"{MOUNT_PATH}/part{{part}}")

def write(seed, part, size):
    rng = random.Random(seed)
    with open("{FOLDER}/syncing", "wb") as file:
        for offset in range(0, size, {MIB}):
            file.write(rng.randbytes(min({MIB}, size - offset)))
            file.flush()
            os.fsync(file.fileno())
    os.rename("{FOLDER}/syncing", f"{FOLDER}/part{{part}}")
    os.fsync(folder)

memory, folder = b"", os.open("{FOLDER}", os.O_RDONLY)
server = socket.create_server(("127.0.0.1", 7007))
print("ready", flush=True)
while True:
    with contextlib.suppress(ConnectionError), server.accept()[0] as caller:
        numbers, answer = [int(word) for word in caller.recv(64).split()], ["done"]
        try:
            if len(numbers) == 3:
                write(*numbers)
            elif numbers:
                memory = random.Random(numbers[0]).randbytes({PART_SIZE})
            else:
                answer = [digest(part) for part in parts()]
        except OSError:
            answer = []
        caller.sendall(" ".join(answer).encode() + b"\\n")
"""


def digest(content: bytes) -> str:
    return f"{len(content)}:{hashlib.sha1(content).hexdigest()[:16]}"


def size_of(digest: str) -> int:
    return int(digest.partition(":")[0])


def pattern(seed: int, size: int = PART_SIZE) -> bytes:
    return random.Random(seed).randbytes(size)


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
        _ask(sandbox, str(seed))
    else:
        folder, user = (MOUNT_PATH, "root") if part in VOLUME_FILES else (FOLDER, None)
        sandbox.files.write(f"{folder}/incoming", pattern(seed), user)
        sandbox.files.rename(f"{folder}/incoming", f"{folder}/part{part}", user)


def download_url(volume_id: str, part: int) -> str:
    return f"/volumecontent/{volume_id}/file?path=/part{part}"


def upload_url(volume_id: str, part: int) -> str:
    return f"{download_url(volume_id, part)}&force=true"


def write_synced(sandbox: Sandbox, part: int, seed: int, size: int) -> None:
    """Make a file hold `pattern(seed, size)`, wholly or not at all, and sync it to the disk."""
    if not _ask(sandbox, f"{seed} {part} {size}"):
        raise OSError("the guest's disk failed a write")


def read(sandbox: Sandbox) -> Contents:
    return tuple(_ask(sandbox, "").split())


def _ask(sandbox: Sandbox, request: str) -> str:
    return sandbox.commands.run(ASK.format(seed=request), timeout=COMMAND_TIMEOUT).stdout.strip()
