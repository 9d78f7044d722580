"""A program that asks for a node's /health until its input ends, and prints how long each took.

It is a process of its own, so that the benchmark's threads cannot hold up its interpreter.
"""

import json
import math
import select
import sys
import time
from http.client import HTTPConnection

INTERVAL_MS = 10


def waits(took: float) -> list[float]:
    """Return the latencies of a request and of the probes that it held up.

    Without those, a node that stalled for most of the time would show one slow answer.
    """
    return [took - INTERVAL_MS * missed for missed in range(math.ceil(took / INTERVAL_MS))]


def main(address: str) -> None:
    connection = HTTPConnection(address)

    def ask() -> float:
        start = time.perf_counter()
        connection.request("GET", "/health")
        with connection.getresponse() as reply:
            if reply.read() or reply.status != 204:
                sys.exit(f"/health answered with status {reply.status}")
        return (time.perf_counter() - start) * 1000

    ask()
    print(flush=True)
    samples: list[float] = []
    while True:
        samples += waits(took := ask())
        if select.select([sys.stdin], [], [], -took % INTERVAL_MS / 1000)[0]:
            break
    json.dump(samples, sys.stdout)


if __name__ == "__main__":
    main(sys.argv[1])
