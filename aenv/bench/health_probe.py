"""A program that asks for a node's /health until its input ends, and prints how long each took."""

import sys
import time
from http.client import HTTPConnection

from aenv.bench.probes import report

INTERVAL_MS = 10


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
    report(iter(ask, None), INTERVAL_MS)


if __name__ == "__main__":
    main(sys.argv[1])
