import lzma
import struct
from collections.abc import Callable
from pathlib import Path

import pytest
import zstandard

from aenv.errors import HostError
from aenv.vm.assets.kernel import Modules, extract_vmlinux

VMLINUX = b"\x7fELF" + bytes(range(256)) * 100


def bzimage(vmlinux: bytes, compress: Callable[[bytes], bytes] = zstandard.compress) -> bytes:
    payload = compress(vmlinux) + struct.pack("<I", len(vmlinux))
    setup = bytearray(4 * 512)
    setup[0x1F1] = 3
    setup[0x202:0x206] = b"HdrS"
    struct.pack_into("<II", setup, 0x248, 100, len(payload))
    return bytes(setup) + bytes(100) + payload + b"the decompressor"


@pytest.mark.parametrize("compress", [zstandard.compress, lzma.compress])
def test_the_elf_file_comes_out_of_a_bzimage(compress: Callable[[bytes], bytes]) -> None:
    assert extract_vmlinux(bzimage(VMLINUX, compress)) == VMLINUX


@pytest.mark.parametrize(
    "image",
    [b"", VMLINUX, bzimage(VMLINUX)[:-60], bzimage(b"not ELF"), bzimage(VMLINUX, bytes)],
    ids=["empty", "no header", "cut short", "not ELF", "unknown compression"],
)
def test_a_bad_kernel_is_refused(image: bytes) -> None:
    with pytest.raises(HostError, match="cannot unpack the kernel"):
        extract_vmlinux(image)


def test_modules_come_once_and_after_what_they_need(tmp_path: Path) -> None:
    needs = {"nft_nat": "nf-nat,nf_tables", "nf-nat": "crc", "nf_tables": "crc", "crc": "", "x": ""}
    (tmp_path / "kernel").mkdir()
    for name, depends in needs.items():
        module = f"{name}\0license=GPL\0depends={depends}\0".encode()
        (tmp_path / "kernel" / f"{name}.ko.xz").write_bytes(lzma.compress(module))
    modules = Modules(tmp_path)

    chosen = modules.select(["nft_*", "built_in", "crc"])

    assert list(chosen) == ["crc", "nf_nat", "nf_tables", "nft_nat"]
    assert chosen["nf_nat"].startswith(b"nf-nat\0")
    assert modules.path_of("nf_nat") == Path("kernel/nf-nat.ko")
