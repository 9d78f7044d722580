"""The parts of a host that every machine uses: the driver, networks, block server and pools."""

import math
import os
import resource
import shutil
import socket
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import trio

from aenv.config import Config
from aenv.errors import AenvError, HostError
from aenv.ids import WHOLE_NODE, Shard
from aenv.sandbox.block_server import Blocks, BlockServer, Connect, SharedBlockServer
from aenv.sandbox.commit_queue import BACKGROUND_DELAY
from aenv.sandbox.disk_pressure import DiskPressure
from aenv.sandbox.memory_manager import MemoryManager
from aenv.sandbox.memory_pressure import MemoryPressure, throttle_near_floor
from aenv.sandbox.snapshot import Snapshot
from aenv.sandbox.stopped_vmms import StoppedVmms
from aenv.sandbox.vm_resources import VmResources
from aenv.sandbox.warm_pool import WarmPool
from aenv.storage.pins import Pins
from aenv.storage.records import Platform
from aenv.tasks import first_error
from aenv.vm.assets import Assets, load_assets
from aenv.vm.drivers.base import Driver
from aenv.vm.drivers.selection import choose_driver
from aenv.vm.guest import PROTOCOL_VERSION
from aenv.vm.isolation.cgroups import Cgroup
from aenv.vm.isolation.child_processes import Launcher, open_launcher
from aenv.vm.isolation.jailed_process import VmmContext, lower_oom_score
from aenv.vm.network.hub import Hub, open_hub
from aenv.vm.network.slots import MAX_SLOTS, SlotPool

# More starts than this at once only slow each other, until all miss their deadlines together.
STARTS_PER_CPU = 8

_PACKAGE_OF_PROGRAM = {"nft": "nftables", "find": "findutils"}
_MODULE_OF_DEVICE = {"/dev/fuse": "fuse", "/dev/net/tun": "tun"}


@dataclass(frozen=True)
class Host:
    assets: Assets
    launcher: Launcher
    cgroup: Cgroup
    driver: Driver
    hub: Hub
    slots: SlotPool
    blocks: Blocks
    starts: trio.CapacityLimiter
    memory_pressure: MemoryPressure
    memory: MemoryManager
    disk_pressure: DiskPressure
    warm_pool: WarmPool
    stopped: StoppedVmms
    background: trio.Nursery  # For work that nobody needs to wait for.

    @property
    def platform(self) -> Platform:
        return Platform(
            vmm=self.driver.name,
            vmm_version=self.driver.version,
            cpu=self.driver.cpu,
            kernel=self.assets.kernel_release,
            agent_protocol=PROTOCOL_VERSION,
        )

    def cannot_restore(self, made_on: Platform) -> str | None:
        """Say why this host cannot restore RAM from that platform, if it cannot."""
        here = self.platform
        if made_on.vmm != here.vmm or not self.driver.can_load(made_on.vmm_version):
            return (
                f"it was made by {made_on.vmm} {made_on.vmm_version}, "
                f"and this node runs {here.vmm} {here.vmm_version}"
            )
        if made_on.cpu != here.cpu:
            return f"it was made on the CPU {made_on.cpu}, and this node has {here.cpu}"
        if made_on.agent_protocol > here.agent_protocol:
            return f"its agent speaks protocol {made_on.agent_protocol}; upgrade aenv"
        return None

    def forget(self, snapshot_id: str) -> None:
        """Close the VMMs that only wait for a restore of this snapshot, and keep it pinned."""
        self.warm_pool.forget(snapshot_id)
        self.stopped.drop(snapshot_id)

    def prefetch_in_background(self, snapshot: Snapshot) -> None:
        """Load a new snapshot's working set, which its first restore would have to wait for."""
        pins = Pins(snapshot)

        async def prefetch() -> None:
            with pins, suppress(AenvError):
                await trio.sleep(BACKGROUND_DELAY)
                await snapshot.prefetch()

        self.background.start_soon(prefetch)


@asynccontextmanager
async def open_host(
    config: Config,
    *,
    bounded: bool = True,
    shard: Shard = WHOLE_NODE,
    blocks_listener: socket.socket | None = None,
) -> AsyncIterator[Host]:
    """Set the host up, after `enter_private_mounts`. VMMs get cgroups only if `bounded`."""
    check_requirements()
    _, max_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_files, max_files))
    lower_oom_score()
    assets = load_assets(config.assets)
    cgroup = Cgroup.for_vmms() if bounded else Cgroup.none()
    async with open_launcher(cgroup.folders) as launcher:
        context = VmmContext(
            launcher, cgroup, config.max_disk_rate, shard.number, config.qemu_code_cache
        )
        driver = await choose_driver(config.vmm, context, assets)
        async with (
            aclosing(driver),
            open_hub(launcher, config.guests_may_reach, config.guests_may_not_reach) as hub,
        ):
            blocks = BlockServer(launcher, config, driver.shared_file_mode, blocks_listener)
            async with _running(config, shard, assets, context, driver, hub, blocks) as host:
                yield host


@asynccontextmanager
async def open_worker_host(
    config: Config, shard: Shard, hub: Hub, cgroup: Cgroup, connect_to_blocks: Connect
) -> AsyncIterator[Host]:
    """Set up a worker's part of a host that the main process has opened."""
    assets = load_assets(config.assets)
    async with open_launcher(has_run_folder=True) as launcher:
        context = VmmContext(
            launcher, cgroup, config.max_disk_rate, shard.number, config.qemu_code_cache
        )
        blocks = SharedBlockServer(config.home, connect_to_blocks)
        async with (
            aclosing(await choose_driver(config.vmm, context, assets)) as driver,
            _running(config, shard, assets, context, driver, hub, blocks) as host,
        ):
            yield host


@asynccontextmanager
async def _running(
    config: Config,
    shard: Shard,
    assets: Assets,
    context: VmmContext,
    driver: Driver,
    hub: Hub,
    blocks: Blocks,
) -> AsyncIterator[Host]:
    """Run the pools and the block server. A process gets its shard's part of each limit."""
    pool_size = math.ceil(config.pool_size / shard.total) if shard.number >= 0 else 0
    starts = math.ceil(STARTS_PER_CPU * len(os.sched_getaffinity(0)) / shard.total)
    processes = shard.total + 1 if shard.total > 1 else 1
    numbers = range(shard.number % processes, MAX_SLOTS, processes)
    slots = SlotPool(hub, pool_size, config.max_network_rate, numbers)
    pressure = MemoryPressure(config.memory_reserve, driver.footprint)
    disk = DiskPressure(config, blocks)
    pool = WarmPool(
        pool_size,
        partial(VmResources, driver, slots, assets),
        lambda: not pressure.is_low(),
        blank=driver.starts_blank,
        may_grow=lambda: pressure.is_ample,
    )
    stopped = StoppedVmms(config.keep_stopped, lambda: pressure.is_ample)

    def drop_spares() -> None:
        stopped.drop_all()
        pool.shrink()

    memory = MemoryManager(config.sleep_after, pressure, disk, drop_spares)
    with first_error():
        async with trio.open_nursery() as nursery:
            await nursery.start(slots.refill_forever)
            await nursery.start(blocks.run)
            await nursery.start(stopped.run)
            nursery.start_soon(pool.refill_forever)
            nursery.start_soon(disk.run, isinstance(blocks, BlockServer))
            nursery.start_soon(memory.run)
            if isinstance(blocks, BlockServer) and context.cgroup.is_v2:
                nursery.start_soon(throttle_near_floor, context.cgroup, pressure)
            yield Host(
                assets=assets,
                launcher=context.launcher,
                cgroup=context.cgroup,
                driver=driver,
                hub=hub,
                slots=slots,
                blocks=blocks,
                starts=trio.CapacityLimiter(starts),
                memory_pressure=pressure,
                memory=memory,
                disk_pressure=disk,
                warm_pool=pool,
                stopped=stopped,
                background=nursery,
            )
            nursery.cancel_scope.cancel()


def check_requirements() -> None:
    """Raise an error that names each missing program and device."""
    missing = [
        f"the program {program} is not on PATH; run `apt-get install {package}`"
        for program, package in _PACKAGE_OF_PROGRAM.items()
        if shutil.which(program) is None
    ]
    for device, module in _MODULE_OF_DEVICE.items():
        try:
            Path(device).open("r+b", buffering=0).close()
        except OSError as error:
            missing.append(
                f"cannot open {device}: {error.strerror}; run `modprobe {module}`, "
                f"or give the container `--device {device}`"
            )
    if missing:
        raise HostError("\n".join(missing))
