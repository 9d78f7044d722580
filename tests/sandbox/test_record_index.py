"""The index on a real disk: its privacy, damage, a full disk, and filters."""

import stat

import pytest

from aenv.sandbox.record_index import RecordIndex, Update, index_path
from aenv.sandbox.selection import Selection, position_of
from aenv.storage.table import Row
from tests.sandbox.test_paused import paused_record


def update(number, history=b"log", **settings):
    record = paused_record().replace(id=f"{number:020}", started_at=number // 2)
    record = record.replace(settings=record.settings.replace(**settings))
    return Update(Row(record, "v"), True, history=history)


def open_index(home):
    index, losses = RecordIndex(index_path(home, "one")), []
    index.database.on_loss = lambda: losses.append(True)
    return index, losses


async def test_it_is_private_and_shared_between_connections(tmp_path):
    (first, _), (second, _) = open_index(tmp_path), open_index(tmp_path)
    await first.write([parked := update(1)])
    assert await second.get(parked.row.record.id) == (parked.row, b"log")
    assert {stat.S_IMODE(x.stat().st_mode) for x in (tmp_path / "index").iterdir()} == {0o600}


@pytest.mark.parametrize("part", ["file", "record"])
async def test_a_damaged_index_starts_empty_and_says_so(tmp_path, part):
    index, losses = open_index(tmp_path)
    if part == "file":
        (tmp_path / "index").mkdir()
        index_path(tmp_path, "one").write_bytes(b"no database" * 1000)
    else:
        await index.write([update(1)])
        await index.database.run(lambda db: db.execute("UPDATE records SET record = x'00'").close())
    assert (await index.select(Selection(), 10), losses) == ([], [True])
    await index.write([update(2)])
    assert await open_index(tmp_path)[0].count_parked() == 1


async def test_a_full_disk_loses_nothing(tmp_path):
    index, losses = open_index(tmp_path)
    await index.write([first := update(1)])
    await index.database.run(lambda db: db.execute("PRAGMA max_page_count = 1").fetchall())
    await index.write([update(2, history=bytes(1 << 20))])
    assert (await index.count_parked(), losses) == (2, [])
    assert await index.get(first.row.record.id) == (first.row, b"log")
    assert await open_index(tmp_path)[0].count_parked() == 1


async def test_it_works_where_no_file_can_be_made(tmp_path):
    (tmp_path / "index").touch()
    index, _ = open_index(tmp_path)
    await index.write([update(1)])
    assert await index.count_parked() == 1


@pytest.mark.parametrize("newest_first", [True, False])
async def test_filters_and_pages_agree_with_a_scan(newest_first):
    values = ["", "a", 'a"]["', "\0", "é"]
    updates = [update(x, metadata={"k": values[x % 5]}, alias=values[x % 3]) for x in range(30)]
    await (index := RecordIndex()).write(updates)
    records = sorted((x.row.record for x in updates), key=position_of, reverse=newest_first)
    filters = [{"metadata": frozenset({("k", value)})} for value in values]
    for terms in [*filters, {"template": "a"}, {"template": "t"}, {"earliest": 7}]:
        wanted = Selection(newest_first=newest_first, after=position_of(records[4]), **terms)
        assert await index.select(wanted, 5) == list(filter(wanted.matches, records[5:]))[:5]
