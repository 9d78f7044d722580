"""The files in deploy/ agree with the node."""

import configparser
import errno
import os
import re
import socket
import subprocess
import tomllib
from pathlib import Path

import pytest
import trio
import yaml

from aenv.api import server
from aenv.cli.doctor.service import STOP_MARGIN
from aenv.config import DEFAULT_FILE, Config, load_config
from aenv.storage.stores.bucket import BucketUrl
from aenv.vm import linux
from tests.support.harness import free_port

ROOT = Path(__file__).parents[1]
DEPLOY = ROOT / "deploy"
STOP_TIME = Config().stop_timeout + STOP_MARGIN


def read_yaml(name):
    return yaml.safe_load((DEPLOY / name).read_text())


@pytest.fixture
def configure(monkeypatch, caplog):
    """The settings of a node in the image, with only these further variables."""

    def load(variables):
        for name in [name for name in os.environ if name.startswith("AENV_")]:
            monkeypatch.delenv(name)
        of_image = dict(re.findall(r"(AENV_\w+)=(\S+)", (DEPLOY / "Dockerfile").read_text()))
        for name, value in (of_image | variables).items():
            monkeypatch.setenv(name, value)
        config = load_config(Path(os.devnull))
        assert caplog.text == ""
        return config

    return load


def test_a_stop_of_the_service_lets_the_node_pause_its_sandboxes():
    unit = configparser.ConfigParser(interpolation=None)
    unit.read(DEPLOY / "aenv.service")
    service = unit["Service"]
    assert (service["KillMode"], service["Delegate"]) == ("mixed", "yes")
    assert int(service["TimeoutStopSec"].removesuffix("min")) * 60 >= STOP_TIME
    assert Config().home.is_relative_to(unit["Unit"]["RequiresMountsFor"])
    script = (DEPLOY / "install.sh").read_text()
    assert service["ExecStart"].split()[0] in script
    assert service["EnvironmentFile"].removeprefix("-") in script
    assert str(DEFAULT_FILE) in script


def test_the_install_script_refuses_an_unknown_option():
    ended = subprocess.run([DEPLOY / "install.sh", "--prefix=/x"], capture_output=True, text=True)
    assert (ended.returncode, ended.stderr) == (2, "usage: deploy/install.sh [--no-start]\n")


def test_docker_is_told_to_wait_for_a_stop_and_to_keep_the_home():
    page = (ROOT / "docs/reference/deployment.md").read_text()
    (seconds,) = re.findall(r"--stop-timeout (\d+)", page)
    assert int(seconds) >= STOP_TIME
    assert f"\nVOLUME {Config().home.parent}\n" in (DEPLOY / "Dockerfile").read_text()


@pytest.mark.parametrize("ipv6", ["on", "off by sysctl", "not in the kernel"])
def test_the_image_listens_on_both_families_or_on_the_one_there_is(configure, monkeypatch, ipv6):
    class OnlyIpv4(socket.socket):
        def __init__(self, family=-1, *arguments, **options):
            if family == socket.AF_INET6:
                raise OSError(errno.EAFNOSUPPORT, "Address family not supported")
            super().__init__(family, *arguments, **options)

    async def connect():
        listeners = await server.listen(address)
        assert listeners[0].socket.family == socket.AF_INET  # `aenv env` names the first.
        for host in ["127.0.0.1", "::1"] if ipv6 == "on" else ["127.0.0.1"]:
            await (await trio.open_tcp_stream(host, address.port)).aclose()
        for listener in listeners:
            await listener.aclose()

    address = configure({}).listen._replace(port=free_port())
    if ipv6 == "not in the kernel":
        monkeypatch.setattr(socket, "socket", OnlyIpv4)
    with linux.inside("net"):
        Path("/proc/sys/net/ipv6/conf/all/disable_ipv6").write_text("0" if ipv6 == "on" else "1")
        subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
        trio.run(connect)


def test_the_image_is_given_all_that_the_wheel_is_built_from():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    scripts = re.findall(r"scripts/[\w-]+", (ROOT / "hatch_build.py").read_text())
    included = set(re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE))
    assert included >= {project["name"], project["readme"], *project["license-files"], *scripts}
    assert [name for name in included if not (ROOT / name).exists()] == []


def test_compose_pins_an_s3_image_that_is_still_public():
    image = read_yaml("compose.yaml")["services"]["s3"]["image"]
    assert "minio/minio" not in image
    assert re.search(r"@sha256:[0-9a-f]{64}", image)


@pytest.mark.parametrize("program", ["silo", "minio"])
def test_compose_starts_the_s3_server_of_either_image(tmp_path, program):
    for name in "mkdir", program:
        (tmp_path / name).write_text(f'#!/bin/sh\necho {name} "$@"\n')
        (tmp_path / name).chmod(0o755)
    *_, script = read_yaml("compose.yaml")["services"]["s3"]["entrypoint"]
    command = ["/bin/sh", "-c", script.replace("$$", "$")]
    printed = subprocess.check_output(command, env={"PATH": str(tmp_path)}, text=True)
    assert printed == f"mkdir -p /data/aenv\n{program} server /data\n"


def test_the_compose_nodes_make_one_cluster(configure):
    services = read_yaml("compose.yaml")["services"]
    s3, _ = services.pop("s3"), services.pop("setup")
    assert len(services) == 3
    for name, service in services.items():
        config = configure(service["environment"])
        store = BucketUrl.parse(config.store)
        assert config.cluster.host == name
        assert store.endpoint == "http://s3:9000"
        assert f"/data/{store.bucket} " in s3["entrypoint"][-1]
        assert service["ports"][0].endswith(f":{config.listen.port}")
        assert service["volumes"] == [f"{name}:{config.home.parent}", f"assets:{config.assets}"]
        assert int(service["stop_grace_period"].removesuffix("m")) * 60 >= STOP_TIME


@pytest.mark.parametrize("pod_ip", ["10.0.0.7", "fd00::7"])
def test_the_daemon_set_declares_the_ports_that_its_node_uses(configure, pod_ip):
    pod = read_yaml("kubernetes/daemonset.yaml")["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    (generated,) = read_yaml("kubernetes/kustomization.yaml")["configMapGenerator"]
    variables = dict(literal.split("=", 1) for literal in generated["literals"])
    for variable in container["env"]:
        variables[variable["name"]] = variable.get("value", "").replace("$(POD_IP)", pod_ip)
    config = configure(variables)

    assert config.cluster.host == pod_ip
    assert BucketUrl.parse(config.store).bucket
    declared = {
        port["name"]: (port.get("protocol", "TCP"), port["containerPort"])
        for port in container["ports"]
    }
    assert declared == {
        "http": ("TCP", config.listen.port),
        "gossip": ("UDP", config.cluster.port),
        "frames": ("TCP", config.frames_port),
    }


def test_a_pod_keeps_its_home_and_drains_the_node_that_lives_there():
    pod = read_yaml("kubernetes/daemonset.yaml")["spec"]["template"]["spec"]
    for container in (*pod["initContainers"], *pod["containers"]):
        (mount,) = container["volumeMounts"]
        assert Path(mount["mountPath"]) == Config().home.parent == Config().assets.parent
    *_, script = pod["containers"][0]["lifecycle"]["preStop"]["exec"]["command"]
    program, seconds, drain = script.split(" ", 2)
    assert (program, drain) == ("timeout", f'aenv drain "$(cat {Config().home}/node-id)"')
    # The hook's time comes out of the grace period.
    assert pod["terminationGracePeriodSeconds"] - int(seconds) >= STOP_TIME
    (volume,) = pod["volumes"]
    assert volume["name"] == mount["name"]
    assert "hostPath" in volume
