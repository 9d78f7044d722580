"""Take the ELF kernel and chosen modules out of an unpacked Debian kernel package."""

import lzma
import re
import struct
from collections.abc import Iterable
from fnmatch import fnmatch
from pathlib import Path

import zstandard

from aenv.errors import HostError

# Offsets of the setup header, from the kernel's Documentation/arch/x86/boot.rst.
SETUP_SECTORS_AT = 0x1F1
MAGIC_AT = 0x202
PAYLOAD_AT = 0x248
SECTOR = 512


def extract_vmlinux(bzimage: bytes) -> bytes:
    """Extract the ELF kernel. Firecracker needs it, and QEMU need not emulate decompression."""
    try:
        if bzimage[MAGIC_AT : MAGIC_AT + 4] != b"HdrS":
            raise ValueError("it has no setup header")
        offset, length = struct.unpack_from("<II", bzimage, PAYLOAD_AT)
        start = (bzimage[SETUP_SECTORS_AT] + 1) * SECTOR + offset
        payload = bzimage[start : start + length]
        # The payload ends with its unpacked size, which the decompressor leaves alone.
        (size,) = struct.unpack("<I", payload[-4:])
        if payload.startswith(zstandard.FRAME_HEADER):
            vmlinux = zstandard.ZstdDecompressor().decompressobj().decompress(payload)
        else:
            vmlinux = lzma.LZMADecompressor().decompress(payload)
        if len(vmlinux) != size or not vmlinux.startswith(b"\x7fELF"):
            raise ValueError("its payload is not a whole ELF file")
    except (ValueError, struct.error, zstandard.ZstdError, lzma.LZMAError) as error:
        raise HostError(f"cannot unpack the kernel ({error}): run `aenv setup` again") from error
    return vmlinux


class Modules:
    """The compressed modules under one `lib/modules/<release>`, by the names modprobe uses."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._files = {_name(file.name): file for file in sorted(folder.rglob("*.ko.xz"))}

    def select(self, patterns: Iterable[str]) -> dict[str, bytes]:
        """Return the matching modules and their dependencies, uncompressed and in load order.

        A pattern that matches nothing is fine: that code is built into the kernel.
        """
        chosen: dict[str, bytes] = {}

        def choose(name: str) -> None:
            if name not in chosen:
                module = lzma.decompress(self._files[name].read_bytes())
                for dependency in _dependencies(module):
                    choose(dependency)
                chosen[name] = module

        for pattern in patterns:
            for name in self._files:
                if fnmatch(name, pattern):
                    choose(name)
        return chosen

    def path_of(self, name: str) -> Path:
        """Return the uncompressed module's path, relative to the release's folder."""
        return self._files[name].relative_to(self.folder).with_suffix("")


def _name(spelling: str) -> str:
    return spelling.removesuffix(".ko.xz").replace("-", "_")


def _dependencies(module: bytes) -> list[str]:
    field = re.search(rb"\0depends=([\w,-]+)\0", module)
    return [_name(name) for name in field[1].decode().split(",")] if field else []
