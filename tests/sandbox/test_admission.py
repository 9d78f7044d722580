"""Admission goes by the memory that is really left, and reclaim by what is really the guest's."""

import pytest
import trio

from aenv.config import GIB, MIB
from aenv.sandbox.event_log import Sample
from aenv.sandbox.memory_pressure import MemoryPressure, throttle_near_floor
from aenv.sandbox.memory_reclaim import Reclaim
from aenv.vm.isolation.cgroups import Cgroup
from tests.support.cgroups import limited_cgroup
from tests.support.harness import eventually, run

HOST = {"proc/meminfo": f"MemTotal: {64 << 20} kB\nMemAvailable: {32 << 20} kB\n"}
V2 = {
    "proc/self/cgroup": "0::/pods/ours\n",
    "sys/fs/cgroup/pods/memory.max": 4 * GIB,
    "sys/fs/cgroup/pods/memory.current": 3 * GIB,
    "sys/fs/cgroup/pods/memory.stat": f"anon 5\nactive_file {GIB // 2}\ninactive_file {GIB // 2}\n",
    "sys/fs/cgroup/pods/ours/memory.max": "max",
}
# A container sees its own group as the root, under a name that is the host's.
V1 = {
    "proc/self/cgroup": "4:memory:/docker/ours\n1:cpu,cpuacct:/\n0::/\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": 4 * GIB,
    "sys/fs/cgroup/memory/memory.usage_in_bytes": 3 * GIB,
    "sys/fs/cgroup/memory/memory.stat": f"inactive_file 7\ntotal_inactive_file {GIB}\n",
}


def pressure_on(root, files, reserve=None):
    for name, content in {"proc/self/cgroup": "0::/\n", **HOST, **files}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{content}")
    return MemoryPressure(reserve, 100 * MIB, root)


@pytest.mark.parametrize(("files", "total", "left"), [({}, 64, 32), (V1, 4, 2), (V2, 4, 2)])
async def test_the_tightest_limit_counts_and_page_cache_does_not(tmp_path, files, total, left):
    pressure = pressure_on(tmp_path, files)
    assert pressure.reading[:2] == (total * GIB, left * GIB)
    assert pressure.reserve == total * GIB // 10


async def test_page_cache_that_guests_map_is_not_offered_to_starts(tmp_path):
    stat = f"inactive_file {GIB}\nfile_mapped {GIB}\nshmem {GIB // 4}\n"
    pressure = pressure_on(tmp_path, V2 | {"sys/fs/cgroup/pods/memory.stat": stat}, reserve=GIB)
    assert (pressure.reading.available, pressure.reading.unused) == (2 * GIB, GIB + GIB // 4)
    assert (pressure.shortage(starting=1), bool(pressure.shortage(starting=2))) == (None, True)


async def test_machines_that_are_starting_count_and_so_does_thrashing(tmp_path):
    pressure = pressure_on(tmp_path, V2, reserve=GIB)
    assert pressure.shortage(starting=9) is None
    assert "memory_reserve" in pressure.shortage(starting=10)
    stalls = {"proc/pressure/memory": "some avg10=60.00 avg60=1\nfull avg10=41.20 avg60=1\n"}
    assert "41%" in pressure_on(tmp_path, stalls).shortage()


async def test_the_kernel_throttles_vmms_at_half_the_floor(tmp_path, nursery, monkeypatch):
    async def limit_with(used):
        (pods / "memory.current").write_text(f"{used}")
        for _ in range(2):  # The first may be from the last reading.
            (vmms / "memory.high").write_text("")
            while not (limit := (vmms / "memory.high").read_text()):  # noqa: ASYNC110
                await trio.sleep(0.01)
        return int(limit)

    monkeypatch.setattr("aenv.sandbox.memory_pressure.THROTTLE_INTERVAL", 0.05)
    vmms = (pods := tmp_path / "sys/fs/cgroup/pods") / "vmms"
    stat = f"anon 5\ninactive_file {GIB // 2}\nactive_file {GIB // 2}\n"
    own = {vmms / "memory.current": 2 * GIB, vmms / "memory.stat": stat}
    pressure = pressure_on(tmp_path, V2 | own)
    nursery.start_soon(throttle_near_floor, Cgroup({"memory": vmms}, is_v2=True), pressure)
    # They have 1 GiB that cannot be dropped, and may take the 2 that are available.
    assert await limit_with(3 * GIB) == 3 * GIB - pressure.floor // 2
    # With nothing left they still get a little, or no guest could be moved to disk.
    assert await limit_with(5 * GIB) == GIB + pressure.floor // 4


def test_a_cache_is_dropped_once_it_is_idle_and_mostly_private():
    reclaim = Reclaim()

    def is_due(time, cpu_percent, moved_mib):
        return reclaim.is_due(
            Sample(time, 2, cpu_percent, 0, 0, 400 * MIB, 0, 0), moved_mib << 20, 30
        )

    assert [is_due(0, 1, 100), is_due(100, 1, 100)] == [False, False]
    assert [is_due(110, 50, 300), is_due(120, 1, 300), is_due(149, 1, 300)] == [False] * 3
    assert [is_due(150, 1, 300), is_due(500, 1, 310)] == [True, False]


@pytest.fixture
def small_cgroup():
    with limited_cgroup(1200 * MIB) as wrapper:
        yield wrapper


@pytest.mark.vm
@pytest.mark.slow
def test_a_node_refuses_work_before_the_kernel_kills_anything(small_cgroup, start_node):
    # A start that waited would get the memory that spare VMMs and balloons give back meanwhile.
    node, sandboxes = start_node(wrapper=small_cgroup, room_timeout="0s", sleep_after="0s"), []
    while (reply := node.api.post("/v2/sandboxes", json={"templateID": "base"})).is_success:
        sandboxes.append(node.connect(reply.json()["sandboxID"]))
        run(sandboxes[-1], "head -c 120M /dev/zero > /dev/shm/held")
    assert (reply.status_code, "Retry-After" in reply.headers) == (429, True)
    assert "short of memory" in reply.json()["message"]
    assert len(sandboxes) * 512 > 1200  # More was promised than there is.
    assert all(isinstance(child, Exception) for child in sandboxes[0].fork(count=20))
    assert {run(each, "stat -c %s /dev/shm/held") for each in sandboxes} == {str(120 << 20)}

    for sandbox in sandboxes[1:]:
        sandbox.kill()
    eventually(lambda: node.api.post("/v2/sandboxes", json={"templateID": "base"}).is_success)
