"""The parts of a Dockerfile's build that need no machine: COPY's rules, and hiding secrets."""

import os
import stat
import subprocess
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from aenv.build_plan import Copy
from aenv.copy_rules import Tree, apply_mode
from aenv.errors import InvalidRequest
from aenv.template.builds.redaction import Redactor
from aenv.template.builds.runner import copying
from tests.dockerfiles.contexts import FILES, write_files


@pytest.fixture
def image(tmp_path):
    write_files(tmp_path / "image", {"etc/passwd": "app:x:7:8::/:", "etc/group": "staff:x:50:"})
    return tmp_path / "image"


@pytest.fixture
def copy(tmp_path, image, monkeypatch):
    """Copies from the tests' context, and lists what is then below /x."""
    monkeypatch.setattr(copying, "SCRATCH", str(tmp_path))
    write_files(tmp_path / "context", FILES)

    def copy(*paths, destination="/x/", **options):
        fields = {"line": 1, "title": "", "source": 0, "destination": destination}
        step = Copy(paths=list(paths), **fields, **options)
        copying.copy(step, Tree(str(tmp_path / "context")), Tree(str(image)))
        return sorted(str(path.relative_to(image / "x")) for path in (image / "x").rglob("*"))

    return copy


@pytest.mark.parametrize(
    ("paths", "options", "expected"),
    [
        (["links/file", "links/above", "links/absolute"], {}, "a.txt above file"),
        (
            ["src"],
            {"exclude": ["*.md", "*ing", "lib", "!lib/u*"]},
            "lib lib/util.py main.py to-file",
        ),
        (["src/**/*.py"], {"parents": True}, "src src/lib src/lib/util.py src/main.py"),
        (["src/./lib/deep"], {"parents": True}, "lib lib/deep lib/deep/data.txt"),
        (["packed/gzip.tgz"], {}, "gzip.tgz"),
        (
            ["packed/unnamed", "packed/fake*"],
            {"unpack": True},
            "fake.tar.gz implied implied/folder implied/folder/file top top/again top/link top/run",
        ),
    ],
)
def test_what_is_copied(copy, paths, options, expected):
    assert copy(*paths, **options) == expected.split()


@pytest.mark.parametrize(("owner", "ids"), [("app", (7, 8)), ("7", (7, 7)), ("5:staff", (5, 50))])
def test_the_owner_is_the_images(copy, image, owner, ids):
    copy("private", owner=owner, mode="go+rX")
    assert [(x.st_uid, x.st_gid) for x in map(os.stat, (image / "x", image / "x/key"))] == [ids] * 2
    assert stat.filemode((image / "x/key").stat().st_mode) == "-rw-r--r--"
    with pytest.raises(InvalidRequest, match="no user or group 'nobody'"):
        copy("a.txt", owner="nobody")


def test_no_link_leads_out_of_the_image(copy, image, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (image / "x").symlink_to(outside)
    copy("a.txt")
    assert (image / outside.relative_to("/") / "a.txt").exists() and not list(outside.iterdir())
    assert copy("b.txt", link=True) == ["b.txt"] and not (image / "x").is_symlink()


@pytest.mark.parametrize("change", ["755", "u+x", "a=rX", "go-w,u=rwxs", "g=u", "o+t-r", "u="])
@pytest.mark.parametrize("mode", [0o640, 0o751])
def test_a_mode_changes_as_by_chmod(tmp_path, change, mode):
    (file := tmp_path / "file").touch()
    file.chmod(mode)
    subprocess.run(["chmod", change, file], check=True, umask=0)
    assert apply_mode(change, stat.S_IFREG | mode) == stat.S_IMODE(file.stat().st_mode)


@given(st.lists(st.integers(0, 60)))
def test_a_secret_is_masked_wherever_the_output_is_cut(cuts):
    output = b"a token, -----KEY-----\r\n{\nsecond line\ntoken"
    redactor = Redactor([b"token\n", b"-----KEY-----\n{\n  second line\n", b""])
    edges = [0, *sorted(cuts), len(output)]
    shown = b"".join(redactor.feed(output[a:b]) for a, b in pairwise(edges))
    assert (shown + redactor.finish()).rstrip() == b"a ****, ****\r\n{\n****\n****"
