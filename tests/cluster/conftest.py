import random
import shutil
from types import SimpleNamespace

import pytest
import trio
import trio.testing

from aenv import ids
from aenv.cluster import membership
from aenv.p2p import mesh
from aenv.sandbox import restorer, state
from tests.cluster.fakes import FakeConnectionManager, FakeMachine
from tests.cluster.hosts import Cluster
from tests.cluster.simulation import Simulation
from tests.support.repeatable import schedule_by


@pytest.fixture(scope="package")
def cluster(shared_node, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    cluster = Cluster(folder)
    try:
        with pytest.MonkeyPatch.context() as patch:
            for name, value in cluster.minio.variables.items():
                patch.setenv(name, value)
            cluster.start(shared_node)
            yield cluster
    finally:
        cluster.remove()
    for node in cluster.nodes:
        assert "Traceback" not in node.log, node.log
    shutil.rmtree(folder)


@pytest.fixture
def nodes(cluster):
    """All three, whole and empty."""
    cluster.reset()
    return cluster.nodes


@pytest.fixture
def simulate(monkeypatch, caplog):
    chance = SimpleNamespace(
        randbelow=random.randrange, token_hex=lambda n: random.randbytes(n).hex()
    )
    monkeypatch.setattr(ids, "secrets", chance)
    monkeypatch.setattr(membership, "secrets", chance)
    monkeypatch.setattr(state, "time", SimpleNamespace(time=trio.current_time))
    monkeypatch.setattr(restorer, "Machine", FakeMachine)
    monkeypatch.setattr(mesh, "ConnectionManager", FakeConnectionManager)
    schedule_by(monkeypatch, random)

    def simulate(seed, store=None, scenario=Simulation.run_with_faults):
        random.seed(seed)
        caplog.clear()
        clock = trio.testing.MockClock(autojump_threshold=0)
        checker = trio.run(Simulation(seed, store).run, scenario, clock=clock)
        checker.faults += [caplog.handler.format(each) for each in caplog.records if each.exc_info]
        return checker

    yield simulate
    random.seed()
