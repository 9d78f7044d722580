"""`aenv volume` and `aenv start --volume`, against a real node."""

import os
import signal

import pytest

from aenv.cli import options
from tests.cli.helpers import aenv, as_json, error_of, invoke, spawn
from tests.cli.trees import awkward_tree, described
from tests.support.harness import WAIT_TIMEOUT, descriptors, eventually, run
from tests.template.images.registry import entry, layer

pytestmark = pytest.mark.vm


def names():
    return aenv("volume", "list", "-q").split()


def files_in(location):
    return aenv("volume", "ls", "-q", location).split()


@pytest.fixture(autouse=True)
def _in_an_empty_folder(node, tmp_path, monkeypatch):
    """Also deletes the volumes that the test leaves."""
    monkeypatch.chdir(tmp_path)
    before = set(names())
    yield
    for name in set(names()) - before:
        aenv("volume", "delete", name)


@pytest.fixture
def data():
    aenv("volume", "create", "data", "--size", "16MiB")


def test_a_tree_comes_back_as_it_went(data, tmp_path):
    tree = awkward_tree(tmp_path / "tree")
    aenv("volume", "cp", "tree", "data:deep/renamed")
    aenv("volume", "cp", "data:/deep/renamed", "back")
    assert described(tmp_path / "back") == described(tree)

    (tmp_path / "single").mkdir()
    aenv("volume", "cp", "data:deep/renamed/large", "data:deep/renamed/out", "single")
    copied = described(tmp_path / "single")
    assert (copied["large"], copied["out"]) == (described(tree)["large"], "/etc/passwd")


@pytest.mark.slow
def test_where_a_copy_lands(data, tmp_path):
    (tmp_path / "folder").mkdir()
    for name in "a", "folder/b":
        (tmp_path / name).write_text(name)
    (tmp_path / "link").symlink_to("in")
    aenv("volume", "cp", "a", "folder/.", "data:in", "--owner", "7:8")
    assert len(as_json("volume", "versions", "data")) == 2
    found = as_json("volume", "ls", "data:in")
    assert [(x["name"], x["uid"], x["gid"]) for x in found] == [("a", 7, 8), ("b", 7, 8)]
    aenv("volume", "cp", "link", "data:")
    assert "is a link" in error_of("volume", "cp", "folder", "data:link")
    aenv("volume", "cp", "folder", "data:link/")
    aenv("volume", "cp", "a", "data:new/")
    assert files_in("data") == ["in", "link", "new"]
    assert (files_in("data:in"), files_in("data:new/a")) == (["a", "b", "folder"], ["a"])

    aenv("volume", "cp", "data:in/folder/.", "data:new", ".")
    aenv("volume", "cp", "data:in/b", "a")
    assert {"b", "new/a"} < described(tmp_path).keys()
    assert (tmp_path / "a").read_text() == "folder/b"
    aenv("volume", "cp", "data:", "all")
    assert described(tmp_path / "all")["."][0] == "drwxr-xr-x"


def test_versions_are_named_cloned_and_deleted(data):
    assert aenv("volume", "tag", "data", "v1") == "data@v1"
    assert aenv("volume", "commit", "data") == "data@v1"
    assert aenv("volume", "clone", "data@v1", "copy") == "copy"
    assert "token" not in as_json("volume", "clone", "copy", "other", "--json")
    assert aenv("volume", "tag", "data@v1", "--remove") == "data@1"
    assert "`aenv volume versions data`" in error_of("volume", "clone", "data@v1", "again")
    assert "is the newest" in error_of("volume", "delete", "data@1")
    assert options.complete_volumes("cop") == ["copy"]

    done = invoke("volume", "delete", "missing", "data", "other")
    assert (done.code, done.out.split()) == (1, ["data", "other"])
    assert "`aenv volume list`" in done.err
    assert {"data", "copy", "other"} & set(names()) == {"copy"}


@pytest.mark.slow
def test_mounts_follow_their_modes(node, data, tidy):
    writer = aenv("start", "-d", "--volume", "data:/out")
    aenv("exec", writer, "sh", "-c", "echo first >/out/note")
    assert aenv("volume", "commit", "data", "--name", "first") == "data@first"
    assert writer in error_of("start", "-d", "-v", "data:/out:rw")
    aenv("exec", writer, "sh", "-c", "echo second >/out/note")
    assert as_json("volume", "grow", "data", "64MiB", "--json")["sizeMB"] == 64
    aenv("exec", writer, "sh", "-c", "head -c 30M /dev/zero >/out/large")
    aenv("volume", "clone", "data@first", "copy")

    reader = aenv("start", "-d", "-v", "data@first:/old", "-v", "copy:/my own:private")
    assert run(node.connect(reader), "cat /old/note") == "first"
    assert "Read-only" in run(node.connect(reader), "touch /old/note 2>&1 || true")
    aenv("exec", reader, "touch", "/my own/scratch")
    aenv("rm", reader, writer)
    assert (files_in("copy"), files_in("data")) == (["note"], ["large", "note"])


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("start -v data", "NAME[@VERSION]:/PATH"),
        ("start -v data:relative", "NAME[@VERSION]:/PATH"),
        ("start -v data:/data:readonly", "NAME[@VERSION]:/PATH"),
        ("start -v missing:/data", "`aenv volume list`"),
        ("volume create a/b", "name"),
        ("volume create new --size 1MiB", "16"),
        ("volume create new --from missing", "No such file"),
        ("volume create new --from /dev/null", "not a folder"),
        ("volume create new --from=", "--from is empty"),
        ("volume create new --from . --image x", "not both"),
        ("volume cp a b", "one side"),
        ("volume cp a:x b:x", "one side"),
        ("volume cp :x .", "neither"),
        ("volume cp missing:x .", "`aenv volume list`"),
        ("volume cp . missing:x", "`aenv volume list`"),
        ("volume cp data@1:x .", "aenv volume clone data@1"),
        ("volume cp . data: --owner root", "UID"),
        ("volume delete data@", "should read VOLUME"),
        ("volume grow data@1 1GiB", "no version"),
        ("volume tag data", "either a name or --remove"),
    ],
)
def test_bad_input_is_named_and_makes_nothing(words, cause, tmp_path):
    assert cause in error_of(*words.split())
    assert "new" not in names() and not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_failed_copy_keeps_the_old_files(data, tmp_path):
    (file := tmp_path / "file").write_text("kept")
    aenv("volume", "cp", "file", "data:")
    file.write_bytes(os.urandom(40 << 20))
    assert "full" in error_of("volume", "cp", "file", "data:")
    assert "full" in error_of("volume", "create", "small", "--size", "16MiB", "--from", ".")
    assert "already" in error_of("volume", "create", "data", "--from", ".")
    assert "small" not in names()
    aenv("volume", "cp", "data:file", ".")
    assert "/missing" in error_of("volume", "cp", "data:missing", "file")
    assert "not a" in error_of("volume", "cp", "data:file/.", "file")
    assert "leaves" in error_of("volume", "cp", "data:../etc/passwd", "file")
    assert described(tmp_path).keys() == {".", "file"} and file.read_text() == "kept"


@pytest.mark.slow
def test_an_interrupted_create_leaves_no_volume(tmp_path):
    with (tmp_path / "sparse").open("wb") as file:
        file.truncate(30 << 30)
    with spawn("volume", "create", "partial", "--from", ".") as process:
        eventually(lambda: "partial" in names(), "the volume")
        eventually(lambda: str(tmp_path / "sparse") in descriptors(process.pid), "the upload")
        process.send_signal(signal.SIGINT)
        assert process.wait(WAIT_TIMEOUT) == 130
    assert "partial" not in names()


@pytest.mark.slow
def test_a_folder_over_the_default_size_gets_a_larger_volume(start_node, tmp_path):
    own = start_node(volume_size="16MiB")
    (tmp_path / "large").mkdir()
    (tmp_path / "large/file").write_bytes(os.urandom(20 << 20))
    with pytest.MonkeyPatch.context() as patch:
        for name, value in own.variables.items():
            patch.setenv(name, value)
        assert as_json("volume", "create", "large", "--from", "large", "--json")["sizeMB"] == 40


@pytest.mark.slow
def test_a_volume_begins_as_an_image(registry, tmp_path):
    image = registry.push("cli-weights", layer(entry("weights", b"from the image")))
    aenv("volume", "create", "model", "--image", image)
    aenv("volume", "cp", "model:weights", ".")
    assert (tmp_path / "weights").read_text() == "from the image"


@pytest.mark.slow
def test_a_terminal_gets_progress_and_tables(data, tidy, terminal, tmp_path):
    (tmp_path / "a\x1b[2J").write_bytes(os.urandom(4 << 20))
    for words in (".", "data:"), ("data:", "back"):
        screen = terminal("volume", "cp", *words)
        screen.expect(r"4\.0/\S+ MiB")
        assert screen.wait() == 0
    writer = aenv("start", "-d", "-v", "data:/out")
    terminal("volume", "list").expect(rf"data +16 MiB +4\S* MiB +2 .* {writer}")
    terminal("volume", "ls", "data").expect(r'-rw-r--r-- +1000:1000 +4 MiB .* "a\\x1b\[2J"')
    terminal("volume", "versions", "data").expect(r"2 +16 MiB")
    terminal("ls", columns=160).expect(f"{writer} .* data:/out:rw")
