"""`aenv cp` against a real guest. tests/client/test_unpacking.py has the hostile archives."""

import os

import pytest

from tests.cli.helpers import aenv, error_of, invoke
from tests.cli.trees import awkward_tree, described
from tests.support.harness import run
from tests.template.images.registry import entry, layer

pytestmark = pytest.mark.vm


def test_a_tree_comes_back_as_it_went(node, box, tmp_path):
    tree = awkward_tree(tmp_path / "tree")
    aenv("cp", tree, f"{box[:8]}:~/renamed")
    output = run(node.connect(box), "stat -c '%U %a %s' renamed/large")
    assert output == "user 751 1200001"
    aenv("cp", f"{box}:renamed", tmp_path / "back")
    assert described(tmp_path / "back") == described(tree)


def test_where_a_copy_lands(node, box, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "folder").mkdir()
    for name in "a", "folder/b":
        (tmp_path / name).write_text(name)
    sandbox = node.connect(box)
    sandbox.files.make_dir("-in")
    aenv("cp", "a", "folder/.", f"{box}:-in")
    assert [each.name for each in sandbox.files.list("-in")] == ["a", "b"]
    aenv("cp", f"{box}:-in/.", f"{box}:-in", "folder")
    aenv("cp", f"{box}:-in/b", "a")
    assert sorted(described(tmp_path / "folder")) == ["-in", "-in/a", "-in/b", ".", "a", "b"]
    assert (tmp_path / "a").read_text() == "folder/b"


def test_errors_say_what_to_do(box, tmp_path):
    (file := tmp_path / "file").write_text("kept")
    assert "--user root" in error_of("cp", file, f"{box}:/etc")
    assert "No such file" in error_of("cp", f"{box}:missing", file)
    assert "no folder" in error_of("cp", f"{box}:a", f"{tmp_path}/missing/")
    assert "one side" in error_of("cp", file, tmp_path)
    assert "one side" in error_of("cp", f"{box}:a", f"{box}:b")
    assert "neither" in error_of("cp", ":a", tmp_path)
    assert os.listdir(tmp_path) == ["file"] and file.read_text() == "kept"  # noqa: PTH208


def test_a_link_from_one_copy_does_not_redirect_the_next(node, box, tmp_path):
    (tmp_path / "outside").mkdir()
    run(node.connect(box), f"ln -s {tmp_path}/outside bait; mkdir -p odd; mkfifo odd/pipe")
    aenv("cp", f"{box}:bait", tmp_path / "got")
    assert "is a link" in error_of("cp", f"{box}:odd", tmp_path / "got")
    assert not list((tmp_path / "outside").iterdir())
    done = invoke("cp", f"{box}:odd", f"{tmp_path}/got/")
    assert done.code == 0 and "left out 1" in done.err
    assert list((tmp_path / "outside").rglob("*")) == [tmp_path / "outside/odd"]


def test_a_cold_start_of_an_image_with_no_programs_can_be_copied_to(node, tidy, registry, tmp_path):
    image = registry.push("cli-empty", layer(entry("note", b"from the image")))
    sandbox_id = aenv("start", "-d", "--cold", image, "--cpus", "1", "--memory", "256MiB")
    aenv("cp", f"{sandbox_id}:/note", tmp_path)
    aenv("cp", tmp_path / "note", f"{sandbox_id}:/again")
    assert node.connect(sandbox_id).files.read("/again") == "from the image"
