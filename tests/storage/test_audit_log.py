"""The audit log's pages: in order across writers, cheap to read, and bounded."""

import random

import trio

from aenv.storage import audit_log
from aenv.storage.audit_log import FLUSH_INTERVAL, AuditLog, position_of
from aenv.storage.gc.expiry import DAY, Retention, find_expired
from aenv.storage.records import AuditEntry
from tests.support.memory_store import MemoryStore


def entry(number, time):
    who = {"team_name": "", "key_id": "", "request_id": ""}
    return AuditEntry(id=f"{number:06}", time=time, action="", objects=("a",), status=200, **who)


async def test_pages_of_many_writers_read_as_one_list(monkeypatch):
    monkeypatch.setattr(audit_log, "MAX_PAGE_SIZE", 20)
    store, chance, time = MemoryStore(), random.Random(0), 1.7e9
    logs, added = [AuditLog(store) for _ in range(3)], {"red": [], "blue": []}
    for number in range(2000):
        time = round(time + chance.choice([0, 0, 1e-6, 1, 1, 1, 5000 * (number % 50 == 0)]), 6)
        log, team = chance.choices(logs, [20, 5, 1])[0], chance.choice(["red", "blue"])
        log.add(team, entry(number, time))
        added[team].insert(0, entry(number, time))
        await log.flush()
    everything = sorted(added["red"] + added["blue"], key=position_of, reverse=True)
    for team, expected in ("red", added["red"]), (None, everything), ("green", []):
        found = []
        while page := await logs[0].read(team, position_of(found[-1]) if found else None, 333):
            found += page
        assert found == expected

    reads, get = [], store.get
    monkeypatch.setattr(store, "get", lambda key: reads.append(key) or get(key))
    assert await logs[0].read("red", None, 10) == added["red"][:10]
    assert len(reads) <= 6


async def test_entries_wait_out_an_outage_and_a_stop_writes_the_last(
    autojump_clock, monkeypatch, caplog
):
    monkeypatch.setattr(audit_log, "MAX_PAGE_SIZE", 4)
    monkeypatch.setattr(audit_log, "MAX_UNWRITTEN_PAGES", 2)
    log = AuditLog(store := MemoryStore())
    async with trio.open_nursery() as nursery:
        nursery.start_soon(log.run)
        store.is_down = True
        for number in range(5):
            log.add("red", entry(number, number))
        await trio.sleep(3 * FLUSH_INTERVAL)
        store.is_down = False
        await trio.sleep(2 * FLUSH_INTERVAL)
        log.add("red", entry(5, 5))
        nursery.cancel_scope.cancel()
    assert [int(each.id) for each in await log.read("red", None, 9)] == [5, 3, 2, 1, 0]
    assert '"id":"000004"' in caplog.text


async def test_pages_expire():
    log = AuditLog(store := MemoryStore())
    log.add("red", entry(0, 0))
    await log.flush()
    (page,) = await store.walk("audit")
    for days, expired in (89, []), (91, [page]):
        found = await find_expired(store, page.modified + days * DAY, Retention(DAY, 90 * DAY, DAY))
        assert found["audit"] == expired
