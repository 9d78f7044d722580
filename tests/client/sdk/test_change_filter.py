"""Which changes a judge applies, and in which steps."""

import base64

import pytest
from e2b import InvalidArgumentException

from aenv.client import Change, ChangesRefusedException
from aenv.client.sdk.apply import Plan
from aenv.client.sdk.change_filter import ChangeFilter


def changes(*lines):
    """Each line is a kind, a type, a path, and any modified fields."""
    words = map(str.split, lines)
    return [Change(kind=x[0], type=x[1], path=x[2], fields=x[3:]) for x in words]


def select(listed, paths=(), exclude=(), protect=()):
    return [change.path for change in ChangeFilter(paths, exclude, protect).select(listed)]


def test_a_path_protects_what_is_under_it_and_no_neighbour():
    listed = changes("added file /repo/tests2", "deleted file /repo/tests/a", "added file /x/a.cfg")
    assert len(select(listed, protect=["/repo/test", "a.c"])) == 3
    with pytest.raises(ChangesRefusedException, match="deleted /repo/tests/a, added /x") as caught:
        select(listed, protect=["//repo//tests/", "*.cfg"])
    assert caught.value.changes == tuple(listed[1:])


def test_what_is_excluded_is_not_refused():
    listed = changes("added file /repo/a", "added file /repo/tests/__pycache__/a.pyc")
    assert select(listed, exclude="__pycache__", protect="/repo/tests") == ["/repo/a"]


def test_a_deleted_folder_stays_for_what_is_excluded_in_it():
    listed = changes("deleted directory /repo", "deleted file /repo/a", "deleted file /repo/test_a")
    assert select(listed, exclude="test_*") == ["/repo/a"]
    assert select(listed[:2], exclude="/repo/test_a") == ["/repo/a"]


@pytest.mark.parametrize("argument", ["exclude", "protect"])
@pytest.mark.parametrize("line", ["modified symlink /repo type", "added symlink /repo/sub"])
def test_a_link_cannot_put_another_file_at_a_kept_path(argument, line):
    with pytest.raises(ChangesRefusedException, match="replaced a folder"):
        select(changes(line), **{argument: "/repo/sub/conftest.py"})


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"paths": "repo"}, "paths has 'repo'"),
        ({"protect": "repo/tests"}, "neither an absolute path"),
        ({"protect": "/repo/test_*.py"}, "neither an absolute path"),
        ({"protect": "/repo/../tests"}, "neither an absolute path"),
        ({"exclude": ""}, "neither an absolute path"),
        ({"exclude": "/repo", "protect": "/repo/tests"}, "which exclude leaves out"),
    ],
)
def test_a_rule_that_could_never_match_is_refused(arguments, cause):
    with pytest.raises(InvalidArgumentException, match=cause):
        select([], **arguments)


def test_a_name_that_only_looks_like_an_excluded_one_is_applied():
    raw = base64.b64encode(b"/a\xff").decode()
    odd = Change(kind="added", type="file", path="/a\ufffd", path_base64=raw)
    assert select([odd], exclude="/a\ufffd") == [odd.path]


def test_what_changes_its_type_is_removed_first():
    plan = Plan(
        changes(
            "modified symlink /a/was-folder type",
            "deleted file /a/was-folder/inner",
            "modified directory /a/was-link type",
            "added file /a/was-link/new",
            "modified directory /b mode",
            "added socket /b/socket",
        )
    )
    assert plan.removals == ["/a/was-folder", "/a/was-link", "/b/socket"]
    assert list(plan.written) == ["/a/was-folder", "/a/was-link", "/a/was-link/new", "/b"]
    assert plan.parents == ["/a"]


@pytest.mark.parametrize(
    "lines",
    [
        ["added symlink /link", "added file /link/through"],
        ["added file /repo/../etc/passwd"],
        ["deleted file /repo//a"],
        ["deleted file /repo/a\0./etc"],
        ["added file relative"],
        [f"added file {'/folder' * 600}"],
    ],
    ids=["through a link", "dots", "two slashes", "NUL", "relative", "too long"],
)
def test_paths_that_a_damaged_disk_could_give_are_refused(lines):
    with pytest.raises(ChangesRefusedException):
        Plan(changes(*lines))
