"""A program that was written against a release keeps working."""

import json

import pytest

from aenv.api.control.network import Network
from aenv.api.control.requests import Create
from tests.compatibility.interface import (
    ONCE_REFUSED_OF_NETWORK,
    RECORDINGS,
    broken_promises,
    offered,
)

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


@pytest.mark.parametrize("empty", [None, False, 0, "", [], {}], ids=repr)
def test_fields_that_were_refused_still_take_every_empty_value(empty):
    network = Network.model_validate_json(json.dumps(dict.fromkeys(ONCE_REFUSED_OF_NETWORK, empty)))
    assert not any(getattr(network, field) for field in ONCE_REFUSED_OF_NETWORK)
    create = Create.model_validate_json(json.dumps({"templateID": "base", "volumeMounts": empty}))
    assert create.volumeMounts is None


def test_only_those_fields_may_get_a_type_and_none_may_go():
    recorded = {"route POST /x body.rules: any", "route POST /x body.a: any"}
    typed = {fact.replace("any", "object") for fact in recorded}
    assert broken_promises(recorded, typed) == ["gone: route POST /x body.a: any"]
    assert len(broken_promises(recorded, set())) == 2


def test_a_requirement_may_be_dropped():
    assert broken_promises(RELEASE | {"route POST /x body.a is required"}, RELEASE) == []
