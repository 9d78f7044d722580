"""One step of group-relative RL: set a task up once, fork a group, and score each in a fork.

Run `eval "$(aenv env)"` first.
"""

import asyncio
import statistics
import time
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager

from aenv.client import AsyncSandbox

# The task is to fix `median`, which a live server uses.
BUGGY = "def median(v): return v[len(v) // 2]"
SERVER = """
import json, socket

with socket.create_server(("127.0.0.1", 7000)) as server:
    print("listening", flush=True)
    while True:
        with server.accept()[0] as client:
            exec(open("stats.py").read())
            client.sendall(b"%g\\n" % median(json.loads(client.recv(999))))
"""

# The policy must never see these, so they enter only a fork that is thrown away.
HIDDEN_TESTS = """
check() {
    exec 3<>/dev/tcp/127.0.0.1/7000 && echo "$1" >&3 && read -u 3 answer
    [ "$answer" = "$2" ] && echo 1 || echo 0
}
check [1,2,3] 2
check [9,1,2] 2
check [1,2,3,4] 2.5
check [9,1,4,2] 3
"""

# What a model might answer. Sample yours here.
SAMPLES = {
    "change nothing": BUGGY,
    "sort first": "def median(v): return sorted(v)[len(v) // 2]",
    "take the mean": "def median(v): return sum(v) / len(v)",
    "sort and average": "def median(v): s, m = sorted(v), len(v) // 2; return (s[m] + s[~m]) / 2",
}


@contextmanager
def step(what: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    print(f"{(time.perf_counter() - start) * 1000:7.0f} ms  {what}", flush=True)


async def set_up(sandbox: AsyncSandbox) -> None:
    await sandbox.files.write("stats.py", BUGGY)
    await sandbox.files.write("server.py", SERVER)
    listening = asyncio.Event()
    server = await sandbox.commands.run(
        "python server.py", background=True, timeout=0, on_stdout=lambda _: listening.set()
    )
    await asyncio.wait_for(listening.wait(), timeout=60)
    await server.disconnect()


async def score(sandbox: AsyncSandbox) -> float:
    async with sandbox.judge("fork") as copy:
        await copy.files.write("tests.sh", HIDDEN_TESTS)
        results = await copy.commands.run("bash tests.sh")
    return statistics.mean(map(int, results.stdout.split()))


async def rollout(sandbox: AsyncSandbox, sample: str) -> float:
    await sandbox.files.write("stats.py", sample)
    reward = await score(sandbox)
    await sandbox.set_metadata({"reward": reward})
    return reward


async def main() -> None:
    async with AsyncExitStack() as exits:
        with step("create a sandbox"):
            source = await exits.enter_async_context(await AsyncSandbox.create())
        with step("add the task, and start its server"):
            await set_up(source)
        with step(f"fork a group of {len(SAMPLES)}, each with that server still running"):
            labels = [{"sample": name} for name in SAMPLES]
            group = await exits.enter_async_context(source.group(metadata=labels))
        with step("act in each, and score it in a throw-away fork"):
            rewards = await asyncio.gather(*map(rollout, group, SAMPLES.values()))

        for name, reward in zip(SAMPLES, rewards, strict=True):
            advantage = (reward - statistics.mean(rewards)) / (statistics.pstdev(rewards) or 1)
            print(f"{'':12}{name:18}reward {reward:.2f}, advantage {advantage:+.2f}")

        best = group[rewards.index(max(rewards))]
        with step("pause the best, which then holds no process and no RAM"):
            await best.pause()
        with step("resume it"):
            await best.connect()
        files = await best.commands.run("echo *")
        print(f"{'':12}it never saw the tests, and has only {files.stdout.strip()}")


if __name__ == "__main__":
    asyncio.run(main())
