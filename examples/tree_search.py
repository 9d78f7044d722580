"""Search a game that has no undo, with one sandbox: snapshot each state, and roll back to it.

Run `eval "$(aenv env)"` first.
"""

import heapq
from collections.abc import Callable

from aenv.client import Sandbox

# Reach the goal from 3. The number lives only in this process's memory, and no move lowers it.
GOAL = 22
MOVES = "+4", "*2"
GAME = """
number=3
echo ready
while read move <moves; do echo $((number = number $move)) >answers; done
"""


def start_game(sandbox: Sandbox) -> None:
    game = sandbox.commands.run(f"mkfifo moves answers; {GAME}", background=True, timeout=0)
    next(iter(game))
    game.disconnect()


def play(sandbox: Sandbox, move: str) -> int:
    return int(sandbox.commands.run(f"echo '{move}' >moves; cat answers").stdout)


def search(sandbox: Sandbox, save: Callable[[], str]) -> list[str]:
    """Search best first: always go on from the state that is nearest to the goal."""
    frontier = [(GOAL, [], save())]
    while frontier:
        _, path, snapshot_id = heapq.heappop(frontier)
        for move in MOVES:
            sandbox.rollback(snapshot_id)
            number, moves = play(sandbox, move), [*path, move]
            print(f"{' '.join(moves):16} gives {number}", flush=True)
            if number == GOAL:
                return moves
            if number < GOAL:
                heapq.heappush(frontier, (GOAL - number, moves, save()))
    raise SystemExit(f"no moves lead to {GOAL}")


def main() -> None:
    snapshot_ids = []

    def save() -> str:
        snapshot_ids.append(sandbox.create_snapshot().snapshot_id)
        return snapshot_ids[-1]

    try:
        with Sandbox.create() as sandbox:
            start_game(sandbox)
            moves = search(sandbox, save)
        print(f"found {' '.join(moves)} with {len(snapshot_ids)} snapshots")
    finally:
        for snapshot_id in snapshot_ids:
            Sandbox.delete_snapshot(snapshot_id)


if __name__ == "__main__":
    main()
