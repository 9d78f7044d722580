"""An S3 store for the benchmark: MinIO on loopback, and a relay that makes it seem far away."""

import math
import os
import secrets
import shutil
import socket
import sys
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import boto3
import trio
from botocore.config import Config

from aenv.config import KIB
from aenv.errors import HostError
from aenv.storage.stores.bucket import DEFAULT_REGION, FAILURES
from aenv.tasks import first_error, gather

LOOPBACK = "127.0.0.1"
BUCKET = "bench"
CHUNK = 64 * KIB
START_LIMIT = 300.0


@dataclass(frozen=True)
class Minio:
    port: int
    variables: dict[str, str]

    def environment(self, others: Mapping[str, str]) -> dict[str, str]:
        """For a node, which no setting of the operator's may lead to a real bucket."""
        return {k: v for k, v in others.items() if not k.startswith("AWS_")} | self.variables


def find_minio() -> str | None:
    return shutil.which("minio") or shutil.which(Path(sys.prefix, "sdks/minio/bin/minio"))


def store_url(port: int, prefix: str = "aenv") -> str:
    return f"s3://{BUCKET}/{prefix}?region={DEFAULT_REGION}&endpoint=http://{LOOPBACK}:{port}"


@asynccontextmanager
async def run_minio(program: str, folder: Path) -> AsyncIterator[Minio]:
    with socket.create_server((LOOPBACK, 0)) as probe:
        port = probe.getsockname()[1]
    user, password = "bench", secrets.token_hex(16)
    settings = {"HOME": str(folder), "PATH": os.defpath}
    settings |= {"MINIO_ROOT_USER": user, "MINIO_ROOT_PASSWORD": password}
    settings |= dict.fromkeys(["MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"], "off")
    command = [program, "server", str(folder), "--address", f"{LOOPBACK}:{port}"]
    client = boto3.Session(user, password, region_name=DEFAULT_REGION).client(
        "s3", endpoint_url=f"http://{LOOPBACK}:{port}", config=Config(proxies={})
    )
    log = folder.with_suffix(".log")
    with log.open("w") as output:
        process = await trio.lowlevel.open_process(
            command, env=settings, stdout=output, stderr=output
        )
    try:
        deadline = trio.current_time() + START_LIMIT
        while True:
            try:
                await trio.to_thread.run_sync(partial(client.create_bucket, Bucket=BUCKET))
                break
            except FAILURES as error:
                if trio.current_time() > deadline:
                    raise HostError(f"MinIO makes no bucket: {error}") from error
            with trio.move_on_after(0.1):
                await process.wait()
                raise HostError(f"MinIO did not start:\n{log.read_text()}")
        keys = {"AWS_ACCESS_KEY_ID": user, "AWS_SECRET_ACCESS_KEY": password}
        yield Minio(port, keys | {"AWS_EC2_METADATA_DISABLED": "true"})
    finally:
        process.kill()
        with trio.CancelScope(shield=True):
            await process.wait()


class _Link:
    """One direction of a wire that all connections share."""

    def __init__(self, bytes_per_second: float, delay: float) -> None:
        self._rate = bytes_per_second
        self._delay = delay
        self._free_at = -math.inf

    async def carry(self, source: trio.SocketStream, target: trio.SocketStream) -> None:
        # Room for more than is ever in flight, or the delay would throttle as well.
        sender, in_flight = trio.open_memory_channel[tuple[float, bytes]](32)

        async def take_in() -> None:
            with sender:
                while chunk := await source.receive_some(CHUNK):
                    start = max(self._free_at, trio.current_time())
                    self._free_at = start + len(chunk) / self._rate
                    await sender.send((self._free_at + self._delay, chunk))

        async def hand_out() -> None:
            async for due, chunk in in_flight:
                await trio.sleep_until(due)
                await target.send_all(chunk)
            await target.send_eof()

        await gather([take_in, hand_out])


@asynccontextmanager
async def throttled(port: int, bytes_per_second: float, round_trip: float) -> AsyncIterator[int]:
    """Gives another port to the same server."""
    up, down = (_Link(bytes_per_second, round_trip / 2) for _ in range(2))

    async def relay(client: trio.SocketStream) -> None:
        with suppress(trio.BrokenResourceError):
            async with await trio.open_tcp_stream(LOOPBACK, port) as server:
                await gather(
                    [partial(up.carry, client, server), partial(down.carry, server, client)]
                )

    listeners = await trio.open_tcp_listeners(0, host=LOOPBACK)
    with first_error():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(trio.serve_listeners, relay, listeners)
            yield listeners[0].socket.getsockname()[1]
            nursery.cancel_scope.cancel()
