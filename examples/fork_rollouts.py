"""Set a task up once, fork it, try another patch in each child, and keep the best.

Run `eval "$(aenv env)"` first, or let `scripts/demo` do it all.
"""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from aenv.client import Sandbox

BUGGY = "def median(v): return v[len(v) // 2]"
TEST = """
from stats import median

cases = [([1, 2, 3], 2), ([9, 1, 2], 2), ([1, 2, 3, 4], 2.5), ([9, 1, 4, 2], 3)]
print(sum(median(values) == wanted for values, wanted in cases) / len(cases))
"""

# What a model might put in place of the buggy line.
FIXES = {
    "take the first": "def median(v): return v[0]",
    "sort first": "def median(v): return sorted(v)[len(v) // 2]",
    "take the mean": "def median(v): return sum(v) / len(v)",
    "sort and average": "def median(v): s, m = sorted(v), len(v) // 2; return (s[m] + s[~m]) / 2",
}

# Its count lives only in memory, so it shows that the process itself is copied.
COUNTER = """
import itertools, socket

with socket.create_server(("127.0.0.1", 7000)) as server:
    print("listening", flush=True)
    for count in itertools.count(1):
        with server.accept()[0] as client:
            client.sendall(b"%d" % count)
"""


@contextmanager
def step(what: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    print(f"{(time.perf_counter() - start) * 1000:7.0f} ms  {what}", flush=True)


def report(what: str) -> None:
    print(f"{'':12}{what}", flush=True)


def add_repository(sandbox: Sandbox) -> None:
    sandbox.files.write("repo/stats.py", f"{BUGGY}\n")
    sandbox.files.write("repo/test_stats.py", TEST)
    commit = "git -c user.name=demo -c user.email=demo@example.com commit -qm 'Add median'"
    sandbox.commands.run(f"cd repo && git init -q && git add . && {commit}")


def start_counter(sandbox: Sandbox) -> None:
    sandbox.files.write("counter.py", COUNTER)
    counter = sandbox.commands.run("python counter.py", background=True, timeout=0)
    next(iter(counter))  # Its first line says that it listens.
    counter.disconnect()


def count(sandbox: Sandbox) -> int:
    return int(sandbox.commands.run("cat < /dev/tcp/127.0.0.1/7000").stdout)


def patch(sandbox: Sandbox, fix: str) -> None:
    diff = f"--- a/stats.py\n+++ b/stats.py\n@@ -1 +1 @@\n-{BUGGY}\n+{fix}\n"
    sandbox.files.write("fix.patch", diff)
    sandbox.commands.run("git -C repo apply ../fix.patch")


def score(sandbox: Sandbox) -> float:
    """The share of the test's cases that pass."""
    return float(sandbox.commands.run("python -B repo/test_stats.py").stdout)


def main() -> None:
    with ExitStack() as exits:
        with step("create a sandbox"):
            source = exits.enter_context(Sandbox.create())
        with step("add a repository with a failing test, and start a counter in memory"):
            add_repository(source)
            start_counter(source)
        report(f"the source scores {score(source):.2f}; its counter says {count(source)}")

        with step(f"fork it {len(FIXES)} ways, each with that counter still running"):
            group = exits.enter_context(source.group(metadata=[{"fix": name} for name in FIXES]))
        children = dict(zip(FIXES, group, strict=True))
        scores = {}
        with step("apply another patch in each child, and run the test"):
            for name, child in children.items():
                patch(child, FIXES[name])
                scores[name] = score(child)
                child.set_metadata({"reward": scores[name]})
        for name, child in children.items():
            report(f"{name:18}scores {scores[name]:.2f}; its counter says {count(child)}")

        winner = children[max(scores, key=lambda name: scores[name])]
        with step("pause the winner, which then holds no process and no RAM"):
            winner.pause()
        with step("resume it"):
            winner.connect()
        for name, sandbox in ("winner", winner), ("source", source):
            report(
                f"the {name} still scores {score(sandbox):.2f}; its counter says {count(sandbox)}"
            )

        with step("kill them all"):
            exits.close()


if __name__ == "__main__":
    main()
