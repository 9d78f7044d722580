"""An image's systemd as the init of its sandboxes."""

import pytest

from tests.api.envd.test_kill_tree import check_a_tree_is_killed
from tests.api.helpers import SDKS
from tests.support.harness import WAIT_TIMEOUT, eventually, run
from tests.template.images.registry import busybox_layer

pytestmark = [pytest.mark.vm, pytest.mark.slow, pytest.mark.timeout(10 * WAIT_TIMEOUT)]

DOCKERFILE = """FROM IMAGE
COPY <<END /etc/systemd/system/counter.service
[Service]
ExecStart=/bin/sleep infinity
Restart=always
[Install]
WantedBy=multi-user.target
END
RUN systemctl enable counter
CMD ["/sbin/init"]
"""
SERVICE_PID = "systemctl show --value --property MainPID counter"


@pytest.fixture(scope="module")
def image(registry):
    archive = SDKS / "systemd/root.tar"
    assert archive.exists(), "run scripts/install-sdks systemd"
    return registry.push("systemd", archive.read_bytes())


def test_a_dockerfile_that_starts_systemd(node, tidy, aenv, image, name, tmp_path):
    (tmp_path / "Dockerfile").write_text(DOCKERFILE.replace("IMAGE", image))
    built = aenv("build", tmp_path, "--name", name)
    assert built.returncode == 0, built.stderr
    sandbox = node.create(name)
    facts = "cat /proc/1/comm /run/e2b/.E2B_SANDBOX_ID; echo; hostname; systemctl is-system-running"
    assert run(sandbox, facts).split() == ["systemd", sandbox.sandbox_id, "sandbox", "running"]
    pid = run(sandbox, SERVICE_PID)
    (child,) = sandbox.fork()
    assert run(child, SERVICE_PID) == pid != "0"
    run(child, f"kill -9 {pid}; kill -TERM $PPID")  # The second is the agent, which ignores it.
    eventually(lambda: run(child, SERVICE_PID) not in ("0", pid), "the service's restart")
    assert "Started counter" in run(child, "journalctl --unit counter")
    run(child, "systemctl daemon-reexec")
    check_a_tree_is_killed(child)

    assert node.api.post(
        f"/sandboxes/{sandbox.sandbox_id}/pause", json={"memory": False}
    ).is_success
    rebooted = node.connect(sandbox)
    eventually(lambda: run(rebooted, f"{SERVICE_PID} || echo 0") != "0", "the service after a boot")


def test_a_cold_start_asks_for_it(node, tidy, aenv, image, registry):
    started = aenv("start", "-d", "--cold", image, "--systemd")
    assert run(node.connect(started.stdout.strip()), "systemctl is-system-running") == "running"
    refused = aenv("start", "-d", "--cold", registry.push("no-init", busybox_layer()), "--systemd")
    assert "the image has no systemd" in refused.stderr
