"""What recording a sandbox's history costs the node."""

import secrets

from aenv.bench.context import BenchContext
from aenv.bench.metered_node import CREATE, PAUSE, MeteredNode, metered_nodes
from aenv.bench.rows import Row, drop_warm_up

COMMANDS, CREATES, PAUSES = 25, 24, 9
TURNS = 3  # In each round.
VARIABLES = {f"VARIABLE_{number}": f"a value to look for, number {number}" for number in range(10)}
# The shell's own, so that the emulated guest does not take long over them.
SILENT, TALKATIVE = "true", "printf '%s: a line of a test log\\n' {1..400}"
# Of 60 kB each. Their text compresses only to half, which is worse than real output.
FILLING_COMMANDS = 72

_TITLES = {
    SILENT: "CPU of a command with its history",
    TALKATIVE: "CPU of a command that prints 10 kB, with its history",
    CREATE: "CPU of a create, a command and a kill, with its history",
    PAUSE: "CPU of a pause, a resume and a command, with a full history",
}


async def command_cost(bench: BenchContext) -> list[Row]:
    no_history = {**bench.environment, "AENV_HISTORY_SIZE": "0B"}
    async with metered_nodes(bench, {"aenv": bench.environment, "no history": no_history}) as sides:
        await _commands(bench, sides)
        for _ in range(bench.few_rounds):
            for side in sides:
                await side.measure_creates(bench.scaled(CREATES))
                await _pauses(bench, side)
    ours, without = sides
    targets = {SILENT: 1.1, TALKATIVE: 1.1}
    return [
        Row(title, "ms", ours.total[name], without.total[name], at_most=targets.get(name))
        for name, title in _TITLES.items()
    ]


async def _commands(bench: BenchContext, sides: list[MeteredNode]) -> None:
    """The turns are short, since the host's speed drifts by more than a history costs."""
    sandboxes = [await side.node.create_and_run(envs=VARIABLES) for side in sides]
    for command in SILENT, TALKATIVE:
        for _ in range(bench.rounds * TURNS + 1):
            for side, sandbox in zip(sides, sandboxes, strict=True):
                before = side.read()
                for _ in range(COMMANDS):
                    await side.node.run(sandbox, command)
                side.total[command].samples.append(side.read().since(before).total / COMMANDS)
        drop_warm_up(*(side.total[command] for side in sides))
    for side, sandbox in zip(sides, sandboxes, strict=True):
        await side.node.kill(sandbox)


async def _pauses(bench: BenchContext, side: MeteredNode) -> None:
    node = side.node
    async with node.sandbox() as sandbox:
        for _ in range(bench.scaled(FILLING_COMMANDS)):
            await node.run(sandbox, f": {secrets.token_hex(30_000)}")
        await side.measure_pauses(sandbox, bench.scaled(PAUSES))
