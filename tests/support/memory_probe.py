"""A process in a guest that holds memory, changes it by a seed, and hashes all of it."""

import hashlib
import shlex

from tests.support.harness import eventually, run

MIB = 1 << 20
SERVER = """
import hashlib, mmap, os, sys
held = mmap.mmap(-1, int(sys.argv[1]) << 20, mmap.MAP_PRIVATE)
if os.fork():
    os._exit(0)
os.setsid()
os.closerange(0, 3)
while True:
    with open("ask") as ask:
        orders = [tuple(map(int, line.split())) for line in ask if line.strip()]
    for start, size, seed in orders:
        if seed:
            part = b"%11d" % seed * 100_000
            for at in range(start, start + size, len(part)):
                end = min(at + len(part), start + size)
                held[at:end] = part[: end - at]
        else:
            held.madvise(mmap.MADV_DONTNEED, start, size)
    with open("answer", "w") as answer:
        print(hashlib.md5(held).hexdigest(), file=answer)
"""


class Probe:
    """Pairs a sandbox with what its memory must be."""

    def __init__(self, sandbox, model):
        self.sandbox, self.model = sandbox, bytearray(model)

    @classmethod
    def install(cls, sandbox, mebibytes):
        run(sandbox, f"mkfifo ask answer; python3 -c {shlex.quote(SERVER)} {mebibytes}")
        probe = cls(sandbox, bytes(mebibytes * MIB))
        probe.check((0, mebibytes * MIB, 1))
        return probe

    def check(self, *changes):
        """Each change is a start, a size and a seed. The seed 0 frees those pages."""
        for start, size, seed in changes:
            unit = b"%11d" % seed if seed else bytes(11)
            self.model[start : start + size] = (unit * (size // 11 + 1))[:size]
        orders = "\n".join(" ".join(map(str, each)) for each in changes)
        found = run(self.sandbox, f"echo '{orders}' > ask; cat answer")
        assert found == hashlib.md5(self.model).hexdigest()


def memory_of(node, sandbox):
    return node.api.get(f"/sandboxes/{sandbox.sandbox_id}/memory").raise_for_status().json()


def until_asleep(node, sandbox):
    return eventually(lambda: (now := memory_of(node, sandbox))["asleep"] and now, "its sleep")
