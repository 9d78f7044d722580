import shutil

import pytest

from tests.cluster.hosts import Cluster


@pytest.fixture(scope="module")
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
