"""Chooses the driver that a node uses."""

import logging
import re
from pathlib import Path

import trio

from aenv.errors import HostError
from aenv.vm import linux
from aenv.vm.assets import Assets
from aenv.vm.assets.firecracker import host_has_kvm
from aenv.vm.drivers.base import Driver, parse_version
from aenv.vm.drivers.firecracker import MIN_VERSION, Firecracker
from aenv.vm.drivers.qemu import Qemu
from aenv.vm.isolation.jail import is_dynamic
from aenv.vm.isolation.jailed_process import VmmContext

log = logging.getLogger(__name__)


async def choose_driver(wanted: str, context: VmmContext, assets: Assets) -> Driver:
    """Return the best driver that this host and `wanted`, the `vmm` setting, allow."""
    reason = "the configuration asks for it"
    if wanted != "qemu":
        try:
            return await _firecracker(context, assets)
        except HostError as error:
            if wanted == "firecracker":
                raise HostError(f'vmm = "firecracker", but {error}') from None
            reason = str(error)
    if assets.qemu is None:
        raise HostError(f"QEMU is missing; run `apt-get install qemu-system-x86` ({reason})")
    driver = Qemu(context, assets, assets.qemu, await _version(assets.qemu))
    log.warning(
        "guests run under QEMU's software emulation, which is slow and no security boundary, "
        "because %s",
        reason,
    )
    return driver


async def _firecracker(context: VmmContext, assets: Assets) -> Driver:
    # The device alone proves nothing: under PVM it opens, and then no stock kernel boots.
    if not host_has_kvm():
        raise HostError(
            "KVM does not work here: that takes a CPU with vmx or svm, and /dev/kvm "
            "(`modprobe kvm_intel` or `modprobe kvm_amd`)"
        )
    try:
        linux.create_kvm_machine()
    except OSError as error:
        raise HostError(f"KVM does not work here: {error.strerror}") from None
    if assets.firecracker is None:
        raise HostError("Firecracker is missing; run `aenv setup`, or set AENV_FIRECRACKER")
    version = await _version(assets.firecracker)
    if parse_version(version) < MIN_VERSION:
        oldest = ".".join(map(str, MIN_VERSION))
        raise HostError(f"Firecracker {version} is older than {oldest}; run `aenv setup`")
    if is_dynamic(assets.firecracker):
        log.warning(
            "%s is no musl build, so it has no seccomp filters; use the one from `aenv setup`",
            assets.firecracker,
        )
    return Firecracker(context, assets, assets.firecracker, version)


async def _version(program: Path) -> str:
    try:
        banner = await trio.run_process([program, "--version"], capture_stdout=True, check=False)
    except OSError as error:
        raise HostError(f"{program} does not run: {error.strerror}") from None
    if found := re.search(rb"\d+\.\d+\.\d+", banner.stdout):
        return found[0].decode()
    raise HostError(f"{program} does not tell its version")
