"""The soak's model accepts what is promised and nothing else. Nothing here runs a guest."""

import json
from contextlib import suppress

import pytest
from typer.testing import CliRunner

from aenv.bench.soak import run
from aenv.bench.soak.model import (
    WRITTEN,
    Loss,
    Model,
    SavedSnapshot,
    VolumeModel,
    Worker,
    check_fallback,
)
from aenv.bench.soak.report import SoakReport
from aenv.cli import app

FIRST, SECOND, THIRD = ("a", "x"), ("b", "x"), ("c", "x")
HERE, BESIDE, THERE = Worker("one", 1), Worker("one", 2), Worker("other", 1)


@pytest.fixture
def deaths():
    return []


@pytest.fixture
def model(deaths):
    """A model with the sandbox `s`, which runs on the worker HERE and holds SECOND."""
    model = Model(deaths)
    model.snapshots["template"] = SavedSnapshot(None, FIRST)
    with model.creating("template") as started:
        started.append("s")
    model.observe_state("s", "running", HERE, 0)
    acknowledge(model.changing("s", 0, "b"))
    return model


def acknowledge(operation):
    with operation:
        pass


def cut_off(operation):
    with suppress(ConnectionError), operation:
        raise ConnectionError


def snapshot(model):
    with model.snapshotting("s") as taken:
        taken.append("saved")


def test_going_back_in_time_is_a_loss_unless_it_was_asked_for(model):
    snapshot(model)
    acknowledge(model.changing("s", 0, "c"))
    model.observe_contents("s", THIRD)
    with pytest.raises(Loss, match="holds"):
        model.observe_contents("s", SECOND)
    acknowledge(model.rolling_back("s", "saved"))
    model.observe_contents("s", SECOND)
    with pytest.raises(Loss):
        model.observe_contents("s", THIRD)


def test_what_was_cut_off_may_or_may_not_have_happened(model):
    cut_off(model.changing("s", 0, "c"))
    cut_off(model.pausing("s"))
    for contents, state in (SECOND, "running"), (THIRD, "paused"):
        model.observe_contents("s", contents)
        model.observe_state("s", state, HERE, 0)
    with pytest.raises(Loss):
        model.observe_contents("s", FIRST)


def test_a_child_begins_as_its_source_and_then_diverges(model):
    with model.forking("s") as started:
        started.append("child")
    acknowledge(model.changing("s", 0, "c"))
    model.observe_contents("child", SECOND)
    with pytest.raises(Loss):
        model.observe_contents("child", THIRD)


def test_a_paused_sandbox_neither_runs_nor_ends_with_its_node(model, deaths):
    acknowledge(model.pausing("s"))
    deaths.append(HERE)
    with pytest.raises(Loss, match="is running, not paused"):
        model.observe_state("s", "running", HERE, 1)
    with pytest.raises(Loss, match="was paused"):
        model.observe_end("s", "node_lost")


@pytest.mark.parametrize(
    ("died", "reason"),
    [(THERE, "node_lost"), (BESIDE, "node_lost"), (HERE, "crashed"), (HERE, None)],
)
def test_a_running_sandbox_ends_only_with_its_node_and_says_so(model, deaths, died, reason):
    snapshot(model)
    deaths.append(died)
    with pytest.raises(Loss, match="is gone"):
        model.observe_end("s", reason)


def test_a_death_that_it_is_known_to_have_survived_explains_nothing(model, deaths):
    deaths.append(HERE)
    model.observe_state("s", "running", HERE, 1)
    with pytest.raises(Loss):
        model.observe_end("s", "node_lost")


def test_a_lost_sandbox_leaves_its_last_acknowledged_snapshot_or_a_later_one(model, deaths):
    snapshot(model)
    acknowledge(model.changing("s", 0, "c"))
    cut_off(model.pausing("s"))
    deaths.append(HERE)
    lost = model.observe_end("s", "node_lost")
    for contents in SECOND, THIRD:
        check_fallback("s", lost, contents)
    for contents in FIRST, None:
        with pytest.raises(Loss, match="last snapshot"):
            check_fallback("s", lost, contents)


def test_only_a_request_changes_a_deadline(model):
    model.observe_deadline("s", "noon", "kill")
    with pytest.raises(Loss, match="ends at"):
        model.observe_deadline("s", "night", "kill")
    acknowledge(model.resuming("s"))
    model.observe_deadline("s", "night", "kill")
    with pytest.raises(Loss, match="on_timeout"):
        model.observe_deadline("s", "night", "pause")


def test_a_running_sandbox_is_not_paused_unasked(model):
    with pytest.raises(Loss, match="is paused, not running"):
        model.observe_state("s", "paused", HERE, 0)


def test_a_sandbox_that_was_called_gone_stays_so(model):
    model.sandboxes["s"].was_called_gone = True
    with pytest.raises(Loss, match="told that it is gone"):
        model.observe_state("s", "running", HERE, 0)


def test_a_lost_sandbox_never_comes_back(model, deaths):
    deaths.append(HERE)
    model.observe_end("s", "node_lost")
    with pytest.raises(Loss, match="is listed"):
        model.observe_listed("s")


def test_a_killed_sandbox_never_comes_back(model):
    model.observe_listed("s")
    acknowledge(model.killing("s"))
    with pytest.raises(Loss, match="after it was killed"):
        model.observe_listed("s")


@pytest.fixture
def volume(model):
    """A volume whose writer `w` runs on the worker HERE, and has changed FIRST to SECOND."""
    model.snapshots["whole"] = SavedSnapshot(None, ("",) * WRITTEN)
    model.volume = VolumeModel("v", {FIRST})
    with model.mounting(model.volume, "whole", "rw") as started:
        started.append("w")
    model.observe_state("w", "running", HERE, 0)
    acknowledge(model.changing("w", WRITTEN, "b"))
    return model.volume


@pytest.mark.parametrize("operation", ["pausing", "snapshotting", "killing"])
def test_a_writers_commit_is_certain_only_once_it_is_acknowledged(model, volume, operation):
    assert volume.contents == {FIRST}
    cut_off(getattr(model, operation)("w"))
    assert (volume.contents, volume.is_in_doubt) == ({FIRST, SECOND}, True)
    acknowledge(getattr(model, operation)("w"))
    assert volume.contents == {SECOND}


def test_only_the_writer_commits_and_has_a_writable_mount(model, volume):
    with model.forking("w") as started:
        started.append("child")
    acknowledge(model.changing("child", WRITTEN, "c"))
    acknowledge(model.pausing("child"))
    assert volume.contents == {FIRST}
    model.observe_mount("child", "private")
    for sandbox_id, mode in ("child", "rw"), ("w", "private"):
        with pytest.raises(Loss, match="its mount is"):
            model.observe_mount(sandbox_id, mode)


def test_a_rollback_commits_first_and_then_takes_the_view_back(model, volume):
    with model.snapshotting("w") as taken:
        taken.append("saved")
    acknowledge(model.changing("w", WRITTEN, "c"))
    acknowledge(model.rolling_back("w", "saved"))
    assert volume.contents == {THIRD}
    model.observe_download(volume, SECOND, is_calm=True)


def test_an_upload_reaches_the_writer_and_commits_its_writes(model, volume):
    acknowledge(model.uploading(volume, "y"))
    assert volume.contents == {("b", "y")}
    model.observe_contents("w", ("",) * WRITTEN + ("b", "y"))
    with pytest.raises(Loss, match="volume v holds"):
        model.observe_download(volume, SECOND, is_calm=True)


def test_a_drain_may_commit_what_is_written_until_it_ends(model, volume):
    with model.draining():
        acknowledge(model.changing("w", WRITTEN, "c"))
    acknowledge(model.changing("w", WRITTEN, "d"))
    assert volume.contents == {FIRST, SECOND, THIRD}


def test_a_lost_writer_leaves_its_volume_free_and_as_last_committed(model, volume, deaths):
    with pytest.raises(Loss):
        model.observe_download(volume, FIRST, is_calm=True)
    deaths.append(HERE)
    model.observe_end("w", "node_lost")
    assert volume.writer is None
    model.observe_download(volume, FIRST, is_calm=True)
    with pytest.raises(Loss):
        model.observe_download(volume, SECOND, is_calm=True)


@pytest.mark.parametrize("losses", [[], ["sandbox s is gone"]])
def test_a_loss_fails_the_command(monkeypatch, losses):
    monkeypatch.setattr(run, "run_soak", lambda _, *given: SoakReport(*given[:2], losses=losses))
    text = CliRunner().invoke(app, ["bench", "--soak", "2"])
    as_json = CliRunner().invoke(app, ["bench", "--soak", "2", "--seed", "5", "--json"])
    assert text.exit_code == as_json.exit_code == len(losses)
    assert f"LOSSES: {len(losses)}" in text.stdout
    assert json.loads(as_json.stdout).items() >= {"seed": 5, "losses": losses}.items()


@pytest.mark.parametrize(
    "words", [["--seed", "1"], ["--fault", "kill"], ["--soak", "1", "--only", "fork"]]
)
def test_an_option_that_would_be_ignored_is_refused(words):
    assert "--soak" in str(CliRunner().invoke(app, ["bench", *words]).exception)
