"""A history's limits, its masks and its retention, without a guest."""

import time

import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st

from aenv.config import KIB, MIB, Config
from aenv.errors import Unavailable
from aenv.sandbox import history_store
from aenv.sandbox.command_record import EXCERPT_SIZE, CommandRecord, Excerpt
from aenv.sandbox.history import (
    CHUNK_ENTRIES,
    CHUNK_SIZE,
    MAX_ENTRIES,
    MAX_UNFINISHED,
    History,
    read_entries,
)
from aenv.sandbox.history_store import HistoryStore
from aenv.sandbox.masking import MAX_LINES, MAX_VALUES, mask, values_of
from aenv.storage.gc.expiry import DAY, Retention, find_expired
from aenv.storage.records import SandboxRecord, SandboxSettings, SavedHistory
from tests.support.memory_store import MemoryStore

SECRET = b"SECRET-VALUE"


def new_history(size=4 * MIB):
    return History(SavedHistory(), "a" * 20, size)


def ended(sandbox_id):
    settings = SandboxSettings(template_id="base")
    return SandboxRecord.model_construct(id=sandbox_id, settings=settings, end_reason="killed")


@pytest.mark.parametrize(("path", "size"), [("/short", 4 * MIB), ("/" + "x" * 4000, 256 * KIB)])
def test_the_oldest_entries_are_dropped_and_counted(path, size):
    history, count = new_history(size), MAX_ENTRIES + 1000
    for _ in range(count):
        history.add_file("write", path, "user")
    saved = history.save()
    indexes = [entry["index"] for entry in read_entries(saved)]
    assert indexes == list(range(saved.dropped, count))
    kept = sum(chunk.size for chunk in saved.chunks) + len(saved.recent)
    assert kept <= size + CHUNK_SIZE
    assert len(indexes) <= MAX_ENTRIES + CHUNK_ENTRIES
    assert len(indexes) > MAX_ENTRIES - CHUNK_ENTRIES or kept > size - 2 * CHUNK_SIZE


def test_a_command_ends_in_a_later_chunk_and_a_copy_does_not_see_it():
    history, record = new_history(), CommandRecord({})
    history.add_command(7, record, command=b"long")
    record.add_output("stdout", b"so far")
    for _ in range(2 * CHUNK_ENTRIES):
        history.add_event("captured")
    copy = History(history.save(), "b" * 20, MIB)
    record.end("exited", 3)
    history.release(7, record)

    assert read_entries(history.save())[0]["exit_code"] == 3
    assert history.continue_command(7) is None
    inherited = read_entries(copy.save())[0]
    assert ("exit_code" in inherited, inherited["stdout"][0]) == (False, b"so far")
    rest = copy.continue_command(7)
    rest.add_output("stdout", b"could hold the value of one of its variables")
    rest.end("exited", 4)
    copy.release(7, rest)
    inherited = read_entries(copy.save())[0]
    assert (inherited["exit_code"], inherited["stdout"][0]) == (4, b"so far")


def test_commands_that_nobody_saw_end_are_bounded():
    history = new_history()
    for pid in range(3 * MAX_UNFINISHED):
        history.add_command(pid, record := CommandRecord({}))
        history.release(pid, record)
    assert len(history.save().unfinished) == MAX_UNFINISHED


@given(
    st.lists(
        st.sampled_from([0, 1, 500, 30_000, *range(EXCERPT_SIZE - 13, EXCERPT_SIZE + 2)]),
        max_size=6,
    ),
    st.integers(1, 5000),
)
def test_no_part_of_a_value_is_kept_wherever_the_cuts_fall(gaps, piece_size):
    output, excerpt = SECRET.join(b"." * gap for gap in gaps), Excerpt({SECRET: "k"})
    for start in range(0, len(output), piece_size):
        excerpt.feed(output[start : start + piece_size])
    head, tail, size, omitted = excerpt.result()
    assert not (head + tail).replace(b"${k}", b"").strip(b".")
    assert (size, omitted) == (len(output), max(0, len(output) - 2 * EXCERPT_SIZE))
    if not omitted:
        assert head == output.replace(SECRET, b"${k}")


@pytest.mark.parametrize(
    ("variables", "text", "masked"),
    [
        ({"A": "abcdef", "B": "abcdefgh"}, "abcdefgh abcdef", "${B} ${A}"),
        ({"A": "abcdef", "B": "defghi"}, "<abcdefghi>", "<${A}>"),
        ({"A": "aaaaaa"}, "aaaaaaaaaaaa.", "${A}${A}."),
        ({"A": "line 1\n" * MAX_LINES}, "line 1\n" * MAX_LINES, "${A}\n"),
        ({"PEM": "first line\nsecond line\n"}, "first line\r\nsecond line", "${PEM}\r\n${PEM}"),
        ({"CI": "true", "N": "1"}, "1 is true", "1 is true"),
    ],
)
def test_values_are_masked_by_name(variables, text, masked):
    assert mask(text.encode(), values_of(variables), 0, len(text)).decode() == masked


@pytest.mark.parametrize(
    "variables",
    [
        {"A": "\n".join("a" * size for size in range(6, 56))},
        {f"V{number}": f"value {number}" for number in range(MAX_VALUES + 1)},
    ],
)
def test_output_that_would_cost_too_much_to_mask_is_omitted(variables):
    excerpt = Excerpt(values_of(variables))
    excerpt.feed(b"a" * 4000)
    assert excerpt.result() == (b"", b"", 4000, 4000)


async def test_an_ended_history_outlasts_an_outage_and_not_its_retention(
    nursery, autojump_clock, monkeypatch
):
    store, config, name = MemoryStore(), Config(history_retention="1d"), "a" * 20
    put = store.put

    async def put_after_a_minute(*arguments):
        if trio.current_time() < 60:
            raise Unavailable("the store is away")
        await put(*arguments)

    monkeypatch.setattr(store, "put", put_after_a_minute)
    monkeypatch.setattr(history_store, "MAX_UNWRITTEN", 1)
    writer, reader = HistoryStore(config, store), HistoryStore(config, store)
    nursery.start_soon(writer.run)
    writer.add_ended(ended(name), SavedHistory())
    writer.add_ended(ended("b" * 20), SavedHistory())
    await writer.flush()
    assert (bool(await writer.find_ended(name)), await reader.find_ended(name)) == (True, None)
    await trio.sleep(70)
    (entry,) = read_entries((await reader.find_ended(name)).history)
    assert (entry["event"], entry["end_reason"]) == ("ended", "killed")

    (stored,) = await store.walk("histories")
    for age, expired in (0.9 * DAY, []), (1.1 * DAY, [stored]):
        found = await find_expired(store, stored.modified + age, Retention(DAY, DAY, DAY))
        assert found["histories"] == expired
    later = time.time() + DAY
    monkeypatch.setattr(history_store.time, "time", lambda: later)
    assert await reader.find_ended(name) is None
