"""`aenv`, but a sandbox with a certain variable gets `sleep` for its VMM, so that a thousand fit.

All else that it holds is real: its task, slot, disk, jail and cgroup.
"""

import runpy
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

from aenv.sandbox import restorer
from aenv.sandbox.host import Host
from aenv.sandbox.machine import LaunchSpec, Machine
from aenv.sandbox.snapshot import Snapshot
from aenv.sandbox.vm_resources import VmResources
from aenv.sandbox.warm_pool import WarmPool
from aenv.vm.drivers.base import Driver, Hardware, Vm
from aenv.vm.drivers.guest_ram import GuestRam
from aenv.vm.isolation.jail import Jail
from aenv.vm.isolation.jailed_process import JailedProcess, VmmContext

MARKER = "BENCH_WITHOUT_GUEST"
# There are no guests to sample, or to put to sleep.
SETTINGS = {"AENV_WORKERS": "1", "AENV_METRICS_INTERVAL": "1d", "AENV_SLEEP_AFTER": "0s"}


class _SleepingVm(Vm):
    def __init__(self, jailed: JailedProcess) -> None:
        super().__init__(jailed)
        self.ram = GuestRam(self.process.pid, None, [])

    async def resume(self) -> None: ...
    async def stop(self) -> None: ...
    async def _disconnect(self) -> None: ...

    async def save(self) -> bytes:
        return b""

    async def remap(self, *arguments: object, **options: object) -> int:
        return 0  # It has no guest's RAM.


class _SleepDriver(Driver):
    def __init__(self, host: Host) -> None:
        self._program = Path(shutil.which("sleep") or "/bin/sleep")
        context = VmmContext(host.launcher, host.cgroup, None)
        super().__init__(context, Jail(self._program, []), "0", "")

    async def boot(self, hardware: Hardware, blank: Vm | None = None) -> Vm:
        jailed = JailedProcess(self._context, self._jail, hardware.slot)
        size = hardware.cpus, hardware.memory
        async with jailed.starting([self._program, "infinity"], hardware.files, size=size):
            return _SleepingVm(jailed)

    async def restore(self, hardware: Hardware, state: bytes, blank: Vm | None = None) -> Vm:
        return await self.boot(hardware)


class _MachineWithoutGuest(Machine):
    async def _initialize_guest(self) -> None: ...


class _Machines:
    def __init__(self) -> None:
        self._host: Host | None = None

    async def restore(self, host: Host, snapshot: Snapshot, spec: LaunchSpec) -> Machine:
        if MARKER not in spec.env:
            return await Machine.restore(host, snapshot, spec)
        if self._host is None:
            new = partial(VmResources, _SleepDriver(host), host.slots, host.assets)
            self._host = replace(host, warm_pool=WarmPool(0, new, bool, blank=False))
        return await _MachineWithoutGuest.restore(self._host, snapshot, spec)


if __name__ == "__main__":
    vars(restorer)["Machine"] = _Machines()
    runpy.run_module("aenv", run_name="__main__")
