"""Commands that give a guest something to do. Each takes the same path for an amount of 0."""

import shlex

# A checksum of one byte of every page. To read the rest would only time the emulation.
READ_NOISE = ": > ask; read sum < answer; echo $sum"


def write_directly(mib: int) -> str:
    """Write to the disk, past the guest's page cache. Zeros would take a short cut."""
    return _python(f"""
import mmap, os
block = mmap.mmap(-1, 1 << 20)
block.write(os.urandom(1 << 20))
file = os.open("big", os.O_WRONLY | os.O_CREAT | os.O_DIRECT)
for _ in range({mib}):
    os.write(file, block)
""")


def hold_memory(mib: int) -> str:
    """Fill memory in a process that stays, or the balloon could reclaim it before a capture."""
    return _python(f"""
import os, signal
filled, done = os.pipe()
if os.fork():
    os.close(done)
    os._exit(0 if os.read(filled, 1) else 1)
os.setsid()
os.closerange(0, 3)
held = os.urandom(4096) * ({mib} << 8)
os.write(done, b".")
signal.pause()
""")


def serve_noise(mib: int) -> str:
    """Start a process that holds random bytes, which `READ_NOISE` reads."""
    return "mkfifo ask answer && " + _python(f"""
import os, zlib
held = os.urandom({mib} << 20)
if os.fork():
    os._exit(0)
os.setsid()
os.closerange(0, 3)
while True:
    os.close(os.open("ask", os.O_RDONLY))
    with open("answer", "w") as answer:
        print(zlib.crc32(held[::4096]), file=answer)
""")


def serve_stamps(mib: int) -> str:
    """Start a process that holds memory for `stamp`. The first byte of each page begins as 0."""
    return "mkfifo ask answer && " + _python(f"""
import os, zlib
held = bytearray(os.urandom(1 << 20)) * {mib}
held[::4096] = bytes({mib} << 8)
if os.fork():
    os._exit(0)
os.setsid()
os.closerange(0, 3)
while True:
    with open("ask") as ask:
        value, step = map(int, ask.read().split())
    sums = zlib.crc32(held[::4096]), zlib.crc32(held[2049::4096])
    held[:: 4096 * step] = bytes([value]) * len(range(0, {mib} << 8, step))
    with open("answer", "w") as answer:
        print(*sums, file=answer)
""")


def stamp(value: int, step: int) -> str:
    """Print checksums of each page's first byte and of another, and set some of the first."""
    return f"echo {value} {step} > ask; read sums < answer; echo $sums"


def fill_and_free(mib: int) -> str:
    return _python(f"import os; os.urandom(4096) * ({mib} << 8)")


def run_test_suite() -> str:
    """Write a small project and test it, with the imports and the files that tests have."""
    return (
        f"mkdir suite && cd suite && cat > test_all.py <<'END' && python3 -m unittest\n{_SUITE}END"
    )


def _python(program: str) -> str:
    return f"python3 -c {shlex.quote(program)}"


_SUITE = """
import asyncio, decimal, gzip, hashlib, json, pathlib, re, sqlite3, subprocess, tempfile, unittest

ROWS = [{"id": n, "name": f"row {n}"} for n in range(2000)]

class Tests(unittest.TestCase):
    def test_json(self):
        self.assertEqual(json.loads(json.dumps(ROWS)), ROWS)

    def test_text(self):
        self.assertEqual(len(re.findall(r"row \\d+", repr(ROWS))), len(ROWS))

    def test_numbers(self):
        self.assertEqual(sum([decimal.Decimal("0.1")] * 10), 1)

    def test_database(self):
        database = sqlite3.connect("rows.db")
        with database:
            database.execute("create table rows (id, name)")
            database.executemany("insert into rows values (:id, :name)", ROWS)
        self.assertEqual(database.execute("select count(*) from rows").fetchone(), (len(ROWS),))

    def test_files(self):
        with tempfile.TemporaryDirectory() as folder:
            path = pathlib.Path(folder, "rows.gz")
            path.write_bytes(gzip.compress(repr(ROWS).encode()))
            printed = subprocess.check_output(["sha256sum", path], text=True)
            self.assertIn(hashlib.sha256(path.read_bytes()).hexdigest(), printed)

    def test_tasks(self):
        self.assertEqual(asyncio.run(asyncio.sleep(0, "done")), "done")
"""
