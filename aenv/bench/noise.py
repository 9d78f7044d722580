"""Data for the block server that compresses to half, about as RAM and root file systems do."""

import os
from pathlib import Path

from aenv.config import MIB
from aenv.storage.layers.runs import BLOCK_SIZE


def half_random(size: int) -> bytes:
    half = BLOCK_SIZE // 2
    return b"".join(os.urandom(half) + b"aenv" * (half // 4) for _ in range(size // BLOCK_SIZE))


def fill(path: Path, size: int) -> None:
    with path.open("r+b") as file:
        for _ in range(size // MIB):
            file.write(half_random(MIB))
