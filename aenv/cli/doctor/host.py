"""Checks that this host can run guests. They move their process to new namespaces for good."""

import logging
import platform
from collections.abc import Awaitable, Callable, Iterator
from contextlib import aclosing
from functools import partial
from pathlib import Path

import trio

from aenv.cli.doctor.findings import Finding, logged_warnings, run_check, skip
from aenv.cli.doctor.limits import kernel_series
from aenv.config import KIB, Config
from aenv.errors import GuestError, HostError, VmmError
from aenv.sandbox.block_server import BlockServer
from aenv.sandbox.host import Host, check_requirements, open_host
from aenv.sandbox.machine import LaunchSpec, Machine
from aenv.sandbox.snapshot import Snapshot
from aenv.storage.pins import Pins
from aenv.storage.records import GuestSettings
from aenv.tasks import first_error
from aenv.template.boot import supervise, warm_up
from aenv.vm import linux
from aenv.vm.assets import load_assets
from aenv.vm.isolation.cgroups import CONTROLLERS, Cgroup
from aenv.vm.isolation.child_processes import enter_private_mounts, open_launcher
from aenv.vm.network.hub import open_hub
from aenv.vm.network.slots import SlotPool

Check = Callable[[Config], Awaitable[str]]

# For mount_setattr, and nftables tables that end with their owner.
MIN_KERNEL = 5, 12

log = logging.getLogger(__name__)


def run_checks(config: Config, scratch: Path | None) -> Iterator[Finding]:
    """Run the checks, with `scratch` as home and store. It is None if it could not be made."""
    checks: list[tuple[str, Check, list[str]]] = [
        ("privileges", check_privileges, []),
        ("kernel", check_kernel, ["privileges"]),
        ("programs", check_programs, ["privileges"]),
        ("assets", check_assets, []),
        ("cgroups", check_cgroups, ["kernel"]),
        ("nftables", check_nftables, ["kernel", "programs"]),
        ("fuse", check_fuse, ["kernel", "programs", "home"]),
        ("kvm", check_guest, ["assets", "nftables", "fuse"]),
    ]
    overrides = {"home": scratch, "store": None, "cluster": None, "pool_size": 0}
    # For each check that did not pass, the one to fix.
    blockers = {} if scratch else {"home": "home"}
    for name, check, needs in checks:
        if blocked := [blockers[each] for each in needs if each in blockers]:
            blockers[name] = blocked[0]
            yield skip(name, blocked[0])
            continue
        yield (finding := run_check(name, partial(check, config.model_copy(update=overrides))))
        if finding.status == "failed":
            blockers[name] = name


async def check_privileges(_: Config) -> str:
    enter_private_mounts()
    linux.unshare("net")  # So that the host gains no link or table, and its forwarding stays.
    return "root, with every capability that a node needs"


async def check_kernel(_: Config) -> str:
    release, machine = platform.release(), platform.machine()
    if machine != "x86_64":
        raise HostError(f"this host is {machine}; use an x86_64 one")
    if kernel_series(release) < MIN_KERNEL:
        oldest = ".".join(map(str, MIN_KERNEL))
        raise HostError(f"Linux {release} is too old; boot {oldest} or later")
    async with open_launcher():
        return f"Linux {release}, with namespaces and small pages on tmpfs"


async def check_programs(_: Config) -> str:
    check_requirements()
    return "the programs and devices that a node needs are here"


async def check_assets(config: Config) -> str:
    assets = load_assets(config.assets)
    return f"{assets.folder}, with Linux {assets.kernel_release} for guests"


async def check_cgroups(config: Config) -> str:
    with logged_warnings() as missing:
        group = Cgroup.for_vmms(warn_if_shared=False)  # The doctor's group is not the node's.
    async with open_launcher(group.folders):
        group.child("trial").set_limits(config.base_cpus, config.base_memory)
    if not missing:
        return "each VMM gets bounds on its CPU, memory and threads"
    log.warning(
        "mount /sys/fs/cgroup writable, with the controllers %s; "
        "a service needs `Delegate=yes`, and a container `--privileged`",
        ", ".join(CONTROLLERS),
    )
    return "a node runs, but one guest can starve the others"


async def check_nftables(config: Config) -> str:
    async with (
        open_launcher() as launcher,
        open_hub(launcher, config.guests_may_reach, config.guests_may_not_reach) as hub,
        SlotPool(hub, 0, config.max_network_rate).take(),
    ):
        return "made the links and rules of a node and of one guest"


async def check_fuse(config: Config) -> str:
    written = bytes(range(256)) * KIB
    await trio.Path(image := config.home / "image").write_bytes(written)
    async with open_launcher() as launcher:
        with first_error():
            async with trio.open_nursery() as nursery:
                blocks = BlockServer(launcher, config, 0o400)
                await nursery.start(blocks.run)
                with Pins() as pins:
                    stack = await (await blocks.client()).import_image(image, pins)
                    read = await trio.Path(stack.path).read_bytes()
                nursery.cancel_scope.cancel()
    if read != written:
        raise HostError("a file read back wrong; set `home` to a folder on ext4 or XFS")
    return "mounted the block server, and read a file through it"


async def check_guest(config: Config) -> str:
    async with open_host(config, bounded=False) as host:
        vmm = f"{host.driver.name} {host.driver.version}"
        try:
            with Pins() as pins:
                await _boot_and_restore(host, config, pins)
        except (VmmError, GuestError) as error:
            raise HostError(
                f"{vmm} cannot run a guest: {error}; delete {config.assets} and run `aenv setup`, "
                "or see `dmesg` for what the host's kernel refused"
            ) from None
    if host.driver.name == "qemu" and config.vmm == "auto":
        log.warning("use bare metal, or turn on nested virtualization for this VM")
    return f"{vmm} booted, captured and restored a guest"


async def _boot_and_restore(host: Host, config: Config, pins: Pins) -> None:
    disk = await (await host.blocks.client()).import_image(host.assets.base, pins)
    guest = GuestSettings(cpus=config.base_cpus, memory=config.base_memory)
    cold = Snapshot(guest=guest, disk=disk, memory=None)
    async with (
        aclosing(await Machine.restore(host, cold, LaunchSpec())) as machine,
        machine.hold(pins) as captured,
    ):
        await machine.aclose()
    async with aclosing(await Machine.restore(host, captured, LaunchSpec())) as machine:
        await supervise(machine, partial(warm_up, machine.guest, guest.user))
        assert captured.memory is not None
        try:
            layout = await (ram := captured.memory.ram).layout()
            await machine.resources.vm.remap([ram.path] * len(layout.files), layout.extents)
        except VmmError as error:
            log.warning(
                "guests will share less memory, and never sleep, since the node %s; it needs "
                "ptrace (kernel.yama.ptrace_scope under 3), and no seccomp filter of its own",
                error,
            )
