"""Gets Docker's programs for the template `docker` out of Debian's packages."""

import shutil
import tempfile
from pathlib import Path

from aenv.vm.assets.debian import Mirror
from aenv.vm.assets.shell import Shell

# Debian 12 has neither Buildx nor today's Compose. These need nothing newer than its libraries.
NEWER_SUITE = "trixie"
NEWER_PACKAGES = ("docker.io", "docker-cli", "docker-buildx", "docker-compose", "containerd")
STABLE_PACKAGES = ("runc", "tini")
# Below /usr.
PROGRAMS = (
    *("sbin/dockerd", "sbin/docker-proxy", "bin/docker", "sbin/runc"),
    *("bin/containerd", "bin/containerd-shim-runc-v2", "bin/tini-static"),
    *("libexec/docker/cli-plugins/docker-buildx", "libexec/docker/cli-plugins/docker-compose"),
)
LINKS = {"bin/docker-init": "tini-static"}


def has_docker(folder: Path) -> bool:
    return all((folder / name).exists() for name in (*PROGRAMS, *LINKS))


def fetch_docker(folder: Path) -> None:
    """Fill a missing or empty folder with what goes into /usr, licences included."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        work = Path(scratch).absolute()
        mirror, tree, draft = Mirror(Shell(lambda line: None), work / "apt"), work / "x", work / "y"
        mirror.suite(NEWER_SUITE).unpack(NEWER_PACKAGES, tree)
        mirror.stable().unpack(STABLE_PACKAGES, tree)
        licences = [f"share/doc/{name}/copyright" for name in NEWER_PACKAGES + STABLE_PACKAGES]
        for name in (*PROGRAMS, *licences):
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(tree / "usr" / name, draft / name)
        for name, target in LINKS.items():
            (draft / name).symlink_to(target)
        for each in draft.rglob("*/"):
            each.chmod(0o755)  # Whatever the umask: COPY gives /usr/bin this mode.
        draft.replace(folder)
