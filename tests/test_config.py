"""The sources of a node's settings, their errors, and `aenv config`."""

import os
import re
from pathlib import Path

import pytest
from typer.testing import CliRunner

from aenv.cli import app
from aenv.config import GIB, Config, load_config
from aenv.errors import HostError

CLEAN = 'cache_size = "2GiB"\npaused_retention = "1.5h"\nlisten = "[::1]:80"\n'


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    for name in [name for name in os.environ if name.startswith("AENV_")]:
        monkeypatch.delenv(name)


def shown(*arguments):
    return CliRunner().invoke(app, ["config", *map(str, arguments)], catch_exceptions=False).stdout


@pytest.fixture
def file(tmp_path):
    return tmp_path / "config.toml"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_reads_the_same_however_it_was_saved(file, encoding, newline):
    file.write_text(CLEAN, encoding=encoding, newline=newline)
    config = load_config(file)
    assert (config.cache_size, config.paused_retention) == (2 * GIB, 5400)
    assert config.listen == ("::1", 80)


def test_a_flag_beats_a_variable_and_that_beats_the_file(file, monkeypatch):
    file.write_text('home = "/file"\nstore = "/file"\nassets = "/file"')
    monkeypatch.setenv("AENV_HOME", "/variable")
    monkeypatch.setenv("AENV_STORE", "/variable")
    config = load_config(file, home="/flag", store=None)
    assert (str(config.home), config.store, str(config.assets)) == ("/flag", "/variable", "/file")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('cach_size = "1GiB"', "unknown key 'cach_size'; did you mean 'cache_size'"),
        ('CACHE-SIZE = "1GiB"', "did you mean 'cache_size'"),
        ('[node]\nvmm = "qemu"', r"no sections; remove the line \[node\]"),
        ("cache_size = 20", "cache_size = 20: needs a number and one of B, KiB"),
        pytest.param(f'cache_size = "{"9" * 400}GiB"', "needs a number", id="400 digits"),
        ('audit_retention = "12h"', "greater than or equal to 1d$"),
        ('max_network_rate = "5GiB"', "less than 4GiB$"),
        ('base_memory = "129MiB"', "a multiple of 2MiB$"),
        ("pool_size = 999", "less than or equal to 256$"),
        ('store = ""', "at least 1 character$"),
        ('listen = "8000"', "needs HOST:PORT"),
        ('vmm = "xen"', "'auto', 'firecracker' or 'qemu'"),
        ("vmm = qemu", "line 1"),
    ],
)
def test_a_mistake_is_named(file, content, message):
    file.write_text(content)
    with pytest.raises(HostError, match=message):
        load_config(file)


@pytest.mark.parametrize(
    ("typo", "right"),
    [
        ("AENV_CACH_SIZE", "AENV_CACHE_SIZE"),
        ("AENV_STOR", "AENV_STORE"),
        ("aenv_vmm", "AENV_VMM"),
        ("AENV_FIRECRAKER", "AENV_FIRECRACKER"),
    ],
)
def test_a_mistyped_variable_is_named(monkeypatch, typo, right):
    monkeypatch.setenv(typo, "1")
    with pytest.raises(HostError, match=f"unknown variable {typo}; did you mean {right}"):
        load_config(Path(os.devnull))


def test_a_variable_that_is_like_no_setting_is_only_warned_of(monkeypatch, caplog):
    monkeypatch.setenv("AENV_MEMORY_LIMIT", "hunter2")
    assert load_config(Path(os.devnull)) == Config()
    assert re.search("AENV_MEMORY_LIMIT is no setting.*the nearest is AENV_MEMORY_", caplog.text)
    assert "hunter2" not in caplog.text


def test_variables_with_another_purpose_pass_in_silence(monkeypatch, caplog):
    for name in "CONFIG", "FIRECRACKER", "OUTER_VM", "SEEDS", "TEST_SEEDS", "FAULT_SEED":
        monkeypatch.setenv(f"AENV_{name}", os.devnull)
    for name in "PORT", "SERVICE_HOST", "SERVICE_PORT_HTTP", "PORT_8000_TCP_ADDR":
        monkeypatch.setenv(f"AENV_{name}", "tcp://127.0.0.1:8000")  # From Kubernetes.
    assert load_config() == Config()
    assert caplog.text == ""


def test_variables_from_a_file_with_crlf_read_like_clean_ones(monkeypatch):
    monkeypatch.setenv("AENV_VMM", "qemu\r")
    monkeypatch.setenv("AENV_STORE", "/store\r")
    assert load_config(Path(os.devnull)) == Config(vmm="qemu", store="/store")


def test_the_settings_are_shown_with_units_and_origins(file, monkeypatch):
    file.write_text(CLEAN)
    monkeypatch.setenv("AENV_MAX_DISK_RATE", "1000MB")
    lines = shown("--config", file, "--cluster", "node1:7000").splitlines()
    assert {" ".join(line.split()) for line in lines} >= {
        f'cache_size = "2GiB" # {file}',
        f'paused_retention = "90m" # {file}',
        'max_disk_rate = "1GB" # AENV_MAX_DISK_RATE',
        'cluster = "node1:7000" # --cluster',
        'gc_interval = "1h" # default',
        "# memory_reserve is not set # default",
    }
    assert len(lines) == len(Config.model_fields)


@pytest.mark.parametrize(
    "content",
    [
        "",
        CLEAN
        + """
        home = '/a "b"\\é🙂 #'
        store = "s3://bucket/x?region=eu-west-1&endpoint=http://s3:9000"
        guests_may_reach = ["10.1.0.0/16", "10.2.0.1"]
        memory_reserve = "1234567B"
        reclaim_after = "0s"
        domain = "aenv.localhost"
        tls = true
        """,
    ],
)
def test_what_is_shown_reads_back(file, content):
    file.write_text(content)
    config = load_config(file)
    file.write_text(shown("--config", file))
    assert load_config(file) == config


@pytest.mark.parametrize(
    ("key", "url"),
    [
        ("hook_url", "https://me:hunter2@hooks.example/"),
        ("hook_url", "https://hooks.example/aenv?token=hunter2"),
        ("store", "s3://me:hunter2%40bucket"),
        ("store", "s3://bucket?region=x&secret=hunter2"),
    ],
)
def test_no_secret_is_shown_or_quoted(file, key, url):
    file.write_text(f'{key} = "{url}"')
    assert f"# {key} is hidden" in (text := shown("--config", file))
    file.write_text(f'hook_url = "x{url}"')
    with pytest.raises(HostError, match="hook_url") as error:
        load_config(file)
    assert "hunter2" not in text + str(error.value)


def test_the_manual_explains_every_key():
    manual = (Path(__file__).parents[1] / "docs/reference/configuration.md").read_text()
    assert [key for key in Config.model_fields if f"`{key}`" not in manual] == []
