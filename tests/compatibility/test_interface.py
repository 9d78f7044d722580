"""A program that was written against a release keeps working."""

import pytest

from tests.compatibility.interface import RECORDINGS, broken_promises, offered

RELEASE = {"route POST /x", "route POST /x body: object", "route POST /x body.a: string"}


@pytest.mark.vm
def test_all_that_any_release_offered_is_still_offered(start_node):
    recordings = sorted(RECORDINGS.iterdir())
    assert RECORDINGS / "8b74cfc.txt" in recordings
    present = offered(start_node)
    for recording in recordings:
        assert broken_promises(set(recording.read_text().splitlines()), present) == []


@pytest.mark.parametrize(
    ("present", "broken"),
    [
        (RELEASE | {"route POST /x body.b: string"}, []),
        (RELEASE | {"route POST /y", "route POST /y query=b is required"}, []),
        (RELEASE | {"route POST /x body.b.c is required"}, []),
        (RELEASE - {"route POST /x body.a: string"}, ["gone: route POST /x body.a: string"]),
        (RELEASE | {"route POST /x body.b is required"}, ["new: route POST /x body.b is required"]),
        (
            RELEASE | {"route POST /x query=b is required"},
            ["new: route POST /x query=b is required"],
        ),
    ],
)
def test_only_a_removal_or_a_new_requirement_breaks_a_promise(present, broken):
    assert broken_promises(RELEASE, present) == broken


def test_a_requirement_may_be_dropped():
    assert broken_promises(RELEASE | {"route POST /x body.a is required"}, RELEASE) == []
