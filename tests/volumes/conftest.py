import pytest
from e2b import Volume

from aenv.ids import new_id


@pytest.fixture
def new_volume(node, tidy):
    """Makes volumes on the shared node, with any of aenv's own fields, until the test ends."""
    made = []

    def make(**fields):
        reply = node.api.post("/volumes", json={"name": f"v-{new_id(8)}", **fields})
        assert reply.status_code == 201, reply.text
        made.append(reply.json()["volumeID"])
        return Volume.connect(made[-1])

    yield make
    for volume_id in made:
        node.api.delete(f"/volumes/{volume_id}")


@pytest.fixture
def volume(new_volume):
    return new_volume()
