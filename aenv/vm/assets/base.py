"""The recipe of `base`, the root file system of the default template."""

from pathlib import Path

from aenv.vm.assets import layout
from aenv.vm.assets.debian import SUITE, Mirror
from aenv.vm.assets.shell import Shell

SIZE = 10 << 30

PACKAGES = (
    *("python3", "python-is-python3", "python3-pip", "python3-venv"),
    *("git", "curl", "wget", "ca-certificates", "socat", "netbase"),
    *("sudo", "procps", "kmod", "iproute2", "iputils-ping", "nftables", "iptables"),
    *("jq", "less", "file", "patch", "unzip", "xz-utils", "zstd", "ncurses-term"),
    *("locales", "tmux", "nodejs", "npm"),  # Agents and their installers count on these.
    "e2fsprogs",  # For the machine that runs a build's steps.
    "libnss-myhostname",  # Resolves whatever host name a sandbox is given.
)
DPKG_OPTIONS = (
    "path-exclude=/usr/share/doc/*",
    "path-include=/usr/share/doc/*/copyright",
    "path-exclude=/usr/share/info/*",
    "path-exclude=/usr/share/locale/*/LC_MESSAGES/*",
    "path-exclude=/usr/share/man/*/*.gz",
)
# Runs inside the new tree once its packages are installed.
CUSTOMIZE = Path(__file__).with_name("customize-base.sh")


def build_base(shell: Shell, mirror: Mirror, work: Path, part: Path) -> None:
    tree = work / "tree"
    transport = work / "transport.conf"
    transport.write_text(f"{mirror.transport_settings()}\n")
    shell.run(
        # In namespaces of its own, its mounts and children end with it, however it ends.
        *("unshare", "--mount", "--pid", "--mount-proc", "--kill-child"),
        *("mmdebstrap", "--mode=root", "--variant=minbase", "--verbose"),
        f"--include={','.join(PACKAGES)}",
        f"--aptopt={transport}",
        # Only the finished image is synced, not each of the tree's files.
        *(f"--dpkgopt={option}" for option in (*DPKG_OPTIONS, "force-unsafe-io")),
        f'--customize-hook=chroot "$1" /bin/sh -eu <<"END"\n{CUSTOMIZE.read_text()}END',
        *(SUITE, str(tree), *map(str, mirror.sources)),
    )

    (tree / "etc/dpkg/dpkg.cfg.d/99mmdebstrap").write_text("\n".join([*DPKG_OPTIONS, ""]))
    # Guests may run on other hosts, and cannot reach this one's private mirror or proxy.
    (tree / "etc/apt/apt.conf.d/99mmdebstrap").unlink(missing_ok=True)
    (tree / "etc/apt/sources.list").write_text("".join(f"{s}\n" for s in mirror.public_sources))
    for copied_from_host in ("etc/hostname", "etc/resolv.conf"):
        (tree / copied_from_host).unlink(missing_ok=True)
        (tree / copied_from_host).touch()

    shell.make_ext4(part / layout.BASE, tree, SIZE)
