"""Fixtures that give tests real nodes. `base` is booted once, and every node restores it."""

import os
import resource
import shutil
import signal
import subprocess
from contextlib import ExitStack

import pytest

from aenv.storage.pins import Pins
from aenv.vm import linux
from aenv.vm.isolation.child_processes import enter_private_mounts
from tests.support.harness import Node, copy_store
from tests.support.mounts import tmpfs_on

pytest_plugins = [
    "tests.support.docker",
    "tests.support.minio",
    "tests.support.module_node",
    "tests.support.record",
]

exercised = pytest.StashKey[str]()


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")


def pytest_configure(config):
    """However pytest was started, no test can reach past this machine or leave a mount on it."""
    if os.geteuid() != 0:
        raise pytest.UsageError("the tests make namespaces and run VMs, so they need root")
    # If SIGINT is ignored, as in a background job, the shells that tests start cannot trap it.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # 1,024 are too few.
    enter_private_mounts()
    linux.unshare("net")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    for name in [name for name in os.environ if name.startswith(("E2B_", "AWS_"))]:
        del os.environ[name]
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    os.environ["AWS_CONFIG_FILE"] = os.environ["AWS_SHARED_CREDENTIALS_FILE"] = os.devnull


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if not config.getoption("--slow"):
        config.hook.pytest_deselected(items=[x for x in items if x.get_closest_marker("slow")])
        items[:] = [x for x in items if not x.get_closest_marker("slow")]
    for item in items:
        if "shared_node" in item.fixturenames:
            item.add_marker(pytest.mark.vm)  # Or it would never run on Firecracker.
        # One worker takes a whole file or folder, which shares its fixtures.
        whole = item.path.parent if item.path.parent.name in ("cluster", "teams") else item.path
        item.add_marker(pytest.mark.xdist_group(f"{whole.parent.name}-{whole.stem}"))


def pytest_make_parametrize_id(val, argname):
    """Workers must agree on the tests' names, and an archive's bytes hold the time."""
    return argname if isinstance(val, bytes) else None


def pytest_testnodedown(node):
    if vmm := getattr(node, "workeroutput", {}).get("exercised"):
        node.config.stash[exercised] = vmm


def pytest_terminal_summary(terminalreporter, config):
    vmm = config.stash.get(exercised, "")
    where = "in an emulated outer VM" if os.environ.get("AENV_OUTER_VM") else "on KVM"
    if vmm.startswith("firecracker"):
        terminalreporter.line(f"Firecracker was exercised: {vmm}, {where}.")
    elif not vmm and os.environ.get("AENV_VMM") == "firecracker":
        terminalreporter.line(f"Any guest ran on Firecracker, {where}; none on the shared node.")
    else:
        ran = f"guests ran on {vmm}, emulated" if vmm else "no test used the shared node"
        terminalreporter.line(f"Firecracker was NOT exercised ({ran}); see --firecracker.")


@pytest.fixture
def pins():
    """Keeps what a test opens until it ends."""
    with Pins() as pins:
        yield pins


@pytest.fixture
def mount_tmpfs(tmp_path):
    """Mounts a tmpfs of a given size, such as "16m", until the test ends."""
    with ExitStack() as mounts:

        def mount(size):
            (folder := tmp_path / f"tmpfs-{size}").mkdir()
            return mounts.enter_context(tmpfs_on(folder, f"size={size}"))

        yield mount


@pytest.fixture(scope="session")
def shared_node(tmp_path_factory, pytestconfig):
    folder = tmp_path_factory.mktemp("shared")
    node = Node(folder / "home").start()
    copy_store(node.store, folder / "pristine")
    (info,) = node.api.get("/nodes").json()
    pytestconfig.stash[exercised] = f"{info['vmm']} {info['vmmVersion']}"
    getattr(pytestconfig, "workeroutput", {})["exercised"] = pytestconfig.stash[exercised]
    yield node
    for sandbox_id in node.sandbox_ids():
        node.api.delete(f"/sandboxes/{sandbox_id}")
    assert node.stop() == 0, node.log
    assert "Traceback" not in node.log, node.log
    shutil.rmtree(folder)


@pytest.fixture(autouse=True)
def clean_shared_log(request):
    """Blames a traceback in the shared node's log on the test that ran meanwhile."""
    if "shared_node" not in request.fixturenames:
        yield
        return
    node = request.getfixturevalue("shared_node")
    start = len(node.log)
    yield
    assert "Traceback" not in node.log[start:], node.log[start:]


@pytest.fixture(scope="session")
def node(shared_node):
    """The node that most tests share. The SDKs' variables point at it."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in shared_node.variables.items():
            patch.setenv(name, value)
        yield shared_node


@pytest.fixture
def tidy(node):
    """Kills whatever the test leaves on the shared node."""
    before = node.sandbox_ids()
    yield
    for sandbox_id in node.sandbox_ids() - before:
        node.api.delete(f"/sandboxes/{sandbox_id}")


@pytest.fixture
def sandbox(node, tidy):
    return node.create()


@pytest.fixture
def start_node(shared_node, tmp_path):
    """Starts a node of the test's own, with any settings, on a store that already holds `base`."""
    nodes = []

    def start(folder=tmp_path, **settings):
        node = Node(folder / f"node{len(nodes)}", **settings)
        if not (node.store / "templates").exists():
            copy_store(shared_node.home.with_name("pristine"), node.store)
        nodes.append(node)
        return node.start()

    yield start
    for node in nodes:
        if node.process.poll() is None:
            node.stop(signal.SIGKILL)
        shutil.rmtree(node.home)
    for node in nodes:
        assert "Traceback" not in node.log, node.log
