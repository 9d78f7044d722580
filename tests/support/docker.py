"""A node that has the template `docker`, and a registry that its guests can reach."""

import os
import shutil
import subprocess

import pytest

from tests.api.helpers import SDKS
from tests.support import lan
from tests.support.harness import AENV, Node, copy_store
from tests.template.images.registry import bash_layer, busybox_layer, folder, layer, serve_registry

PACKAGES = SDKS / "docker/packages"


@pytest.fixture(scope="session")
def docker_node(shared_node, tmp_path_factory):
    """Its `image` is busybox with bash, whose WORKDIR is /app."""
    work = tmp_path_factory.mktemp("docker")
    assert PACKAGES.exists(), "run scripts/install-sdks docker"
    with serve_registry(work, work / "storage", host=lan.add_address()) as registry:
        settings = {"guests_may_reach": [lan.ADDRESS], "insecure_registries": [registry.address]}
        node = Node(work / "home", qemu_code_cache="256MiB", **settings)
        copy_store(shared_node.home.with_name("pristine"), node.store)
        node.start()
        try:
            layers = busybox_layer(), bash_layer(), layer(folder("app"))
            node.image = registry.push("box", *layers, config={"WorkingDir": "/app"})
            node.registry = registry
            options = "--packages", PACKAGES, "--insecure-registry", registry.address
            subprocess.run(
                [*AENV, "build-docker", *options], env=os.environ | node.variables, check=True
            )
            yield node
        finally:
            assert node.stop() == 0 and "Traceback" not in node.log, node.log
            shutil.rmtree(node.home)
