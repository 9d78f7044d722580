"""The recipe of the boot part: the kernel, its boot modules and the tools drive."""

import shutil
from pathlib import Path

from aenv.config import MIB
from aenv.vm.assets import layout
from aenv.vm.assets.debian import Mirror
from aenv.vm.assets.kernel import Modules, extract_vmlinux
from aenv.vm.assets.shell import Shell

KERNEL_PACKAGE = "linux-image-6.12-cloud-amd64"

BOOT_MODULES = ("virtio_mmio", "virtio_blk", "virtio_net", "virtio_balloon")
# Enough for containers and firewalls inside a guest.
TOOLS_MODULES = (
    *("overlay", "squashfs", "loop", "fuse", "binfmt_misc"),
    *("bridge", "br_netfilter", "veth", "tun", "dummy", "macvlan", "vxlan"),
    *("nf_*", "nft_*", "nfnetlink*", "xt_*", "ip_set*"),
    *("ip_tables", "iptable_*", "ipt_*", "ip6_tables", "ip6table_*", "ip6t_*"),
    *("tcp_diag", "udp_diag", "unix_diag"),  # For ss.
    *("kvm_amd", "sch_tbf"),  # For the outer VM of scripts/with-kvm.
)


def build_boot(shell: Shell, mirror: Mirror, work: Path, part: Path) -> None:
    index = mirror.stable()
    unpacked = work / "packages"
    index.unpack([index.dependency_of(KERNEL_PACKAGE), "busybox-static", "bash-static"], unpacked)

    (bzimage,) = unpacked.glob("boot/vmlinuz-*")
    release = bzimage.name.removeprefix("vmlinuz-")
    (part / layout.KERNEL).write_bytes(extract_vmlinux(bzimage.read_bytes()))
    (part / layout.KERNEL_RELEASE).write_text(f"{release}\n")

    modules = Modules(unpacked / "lib/modules" / release)
    (part / layout.BOOT_MODULES).mkdir()
    for order, (name, module) in enumerate(modules.select(BOOT_MODULES).items()):
        (part / layout.BOOT_MODULES / f"{order:02}-{name}.ko").write_bytes(module)

    tools = work / "tools"
    _add_programs(shell, unpacked / "bin", tools / "bin")
    _add_modules(modules, tools / "lib/modules" / release)
    shell.run("depmod", "--basedir", tools, release)
    used = sum(file.lstat().st_blocks * 512 for file in tools.rglob("*"))
    size = (used // MIB + 4) * MIB
    shell.make_ext4(part / layout.TOOLS, tools, size, "-N", "2048", "-O", "^resize_inode")


def _add_programs(shell: Shell, source: Path, target: Path) -> None:
    target.mkdir(parents=True)
    shutil.copy(source / "bash-static", target / "bash")
    shutil.copy(source / "busybox", target / "busybox")
    for applet in shell.run(target / "busybox", "--list"):
        if applet != "busybox":
            (target / applet).symlink_to("busybox")


def _add_modules(modules: Modules, target: Path) -> None:
    for name, module in modules.select(TOOLS_MODULES).items():
        file = target / modules.path_of(name)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(module)
    # From these, depmod learns what is built in, so that modprobe accepts those names too.
    for listing in modules.folder.glob("modules.*"):
        shutil.copy(listing, target)
